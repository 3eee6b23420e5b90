#include "linear/epilogue_sweep.hpp"

#include "linear/blocks.hpp"
#include "linear/epilogue/exponential_jobs.hpp"

namespace kloss::detail {
namespace {

/// A row's tiles are merged in two steps, with at most this many parts between them.
constexpr int most_folds = 24;

int tiles_in(std::int64_t columns) {
  return static_cast<int>(divide_up(columns, epilogue_tile_columns));
}

Block with_rows(Block block, std::int64_t rows) {
  block.rows = rows;
  return block;
}

}  // namespace

EpilogueSweep::EpilogueSweep(const Resources& resources, const LinearCall& call,
                             const ChosenSteps& chosen, const Block& shape, Work work,
                             const Blocking& blocking, Arena& arena)
    : resources_(resources),
      call_(call),
      work_(work),
      blocking_(blocking),
      has_exponentials_(call.student->kept ||
                        (work.gradient && call.can_store_exponentials(shape.spec))),
      loop_(resources.backend, call, chosen, work, shape.rows, blocking.rows, arena),
      merger_(resources.backend, work.statistics ? resources.communicator : nullptr,
              with_rows(shape, blocking.rows), work.statistics && blocking.columns < shape.columns,
              arena),
      chosen_(chosen) {
  const std::int64_t rows = blocking.rows;
  const std::int64_t features = call.student->features;
  const auto hidden_states = [&](bool needed) {
    return Matrix{arena.take<bfloat16>(needed ? rows * features : 0), features, Type::bfloat16};
  };
  gathered_ = hidden_states(call.skip_dropped_rows);
  if (chosen.has_top_k()) logits_ = take_block(arena, blocking, Type::float32);
  references_ = arena.take<float>(has_exponentials_ ? rows : 0);
  factors_ = arena.take<float>(has_exponentials_ && work.gradient ? rows : 0);
  const std::int64_t words =
      work.statistics ? rows * word_count(shape.spec, Fields::first_round) : 0;
  folded_words_ =
      arena.take<std::uint32_t>(words * std::min(most_folds, tiles_in(blocking.columns)));

  // One piece of memory serves three uses in turn: the tiles' statistics, the sums of the hidden
  // gradient and, if a block has whole rows, the scaled hidden states.
  const bool whole_rows = call.student->kept || blocking.columns >= shape.columns;
  const bool sums = LayerGradient::sums_by_group(resources, call);
  const bool scales_there = whole_rows && call.weight_gradient;
  tile_words_ = arena.take<std::uint32_t>(
      std::max(words * tiles_in(blocking.columns), sums           ? rows * features
                                                   : scales_there ? rows * features / 2
                                                                  : 0));
  if (!work.gradient) return;
  scaled_ = hidden_states(!whole_rows && call.weight_gradient);
  if (scales_there) scaled_.data = tile_words_;
  if (!call.student->kept) exponentials_ = take_block(arena, blocking, Type::bfloat16);
  scratch_ = take_scratch(arena, resources.gemm, blocking, Type::bfloat16);
  layer_.emplace(resources, call, shape, blocking, reinterpret_cast<float*>(tile_words_), arena);
}

void EpilogueSweep::run(const Block& whole, const RowMemory& memory) const {
  const RowLoop::Split split = loop_.run(whole, memory, [&](const RowGroup& rows) {
    if (rows.order != nullptr) {
      launch(
          resources_.backend,
          CopyJob{
              rows.of(call_.student->hidden), {gathered_}, rows.count(), call_.student->features});
    }
    if (has_exponentials_) {
      const EpilogueProduct all = product(whole, rows, {0, whole.columns}, Pass::first_round);
      launch(resources_.backend,
             ReferenceJob{all.block, all.layer, chosen_.ids(), references_, memory.state});
    }
    work_.statistics ? statistics(whole, rows)
                     : chosen_.compute_terms(rows.block_of(whole, {}), rows.memory);
    const bool entropy_gradient = call_.function != nullptr
                                      ? call_.function->run(rows.memory, rows.callers_rows)
                                      : call_.entropy_gradient;
    if (work_.gradient) gradient(whole, rows, from_exponentials(whole.spec, entropy_gradient));
  });
  if (layer_) layer_->finish(whole, split);
}

EpilogueProduct EpilogueSweep::product(const Block& whole, const RowGroup& rows,
                                       const Range& columns, Pass::Kind kind) const {
  const LinearSource& source = *call_.student;
  Block block = rows.block_of(whole, columns);
  block.student = block.gradient =
      source.kept ? source.kept->from(rows.first, columns.first) : exponentials_;
  return {{rows.order != nullptr ? gathered_ : source.hidden.from(rows.first),
           source.weight.from(columns.first), source.bias.value_or(Matrix{}).from(0, columns.first),
           static_cast<int>(source.features)},
          source.logit_type != Type::float32,
          block,
          {kind, rows.memory.statistics, tile_words_}};
}

void EpilogueSweep::multiply(const EpilogueProduct& product) const {
  if (product.block.rows > 0 && product.block.columns > 0) resources_.epilogue->run(product);
}

void EpilogueSweep::statistics(const Block& whole, const RowGroup& rows) const {
  const auto add = [&](const Range& columns, BlockPlace place) {
    EpilogueProduct first = product(whole, rows, columns, Pass::first_round);
    if (has_exponentials_ && (place.last || call_.student->kept)) first.references = references_;
    first.logits = logits_;
    multiply(first);
    const std::int64_t words = rows.count() * word_count(whole.spec, Fields::first_round);
    const Parts tiles{whole.spec, Fields::first_round, tile_words_, tiles_in(columns.count), words};
    Parts parts = tiles;
    if (parts.count > most_folds) {
      const int group = divide_up(parts.count, most_folds);
      launch(resources_.backend,
             FoldJob{parts, rows.memory.tasks, rows.count(), group, folded_words_});
      parts.words = folded_words_;
      parts.count = divide_up(parts.count, group);
    }
    merger_.merge(parts, rows.memory, place);
    first.block.student = logits_;
    // A tile's maximum leaves out the set-aside columns, which a top-k must see.
    const bool sets_aside = whole.spec.labels || whole.spec.sums_tail;
    chosen_.after_first_round(first.block, rows.memory, place,
                              sets_aside ? Tiles{} : Tiles{tiles, epilogue_tile_columns});
  };
  // For a gradient, go backwards: the exponentials that remain are then those of the block that the
  // gradient starts with. A top-k, which never has a gradient, needs rising columns.
  for_each_block(whole.columns, blocking_.columns, add, work_.gradient);
}

void EpilogueSweep::recompute_exponentials(const Block& whole, const RowGroup& rows,
                                           const Range& columns) const {
  EpilogueProduct only = product(whole, rows, columns, Pass::first_round);
  only.references = references_;
  only.pass.words = nullptr;
  only.block.chosen = {};
  LossSpec& spec = only.block.spec;
  spec.entropy = spec.smoothed = spec.argmax = spec.sums_tail = false;
  spec.top_k = Divergence::none;
  multiply(only);
}

void EpilogueSweep::gradient(const Block& whole, const RowGroup& rows, FromExponentials way) const {
  const Backend& backend = resources_.backend;
  const bool kept = call_.student->kept.has_value();
  const std::int64_t step = kept ? whole.columns : blocking_.columns;
  for_each_block(whole.columns, step, [&](const Range& columns, BlockPlace place) {
    EpilogueProduct direct = product(whole, rows, columns, Pass::gradient);
    if (way != FromExponentials::not_at_all) {
      if (!kept && !(work_.statistics && place.first)) recompute_exponentials(whole, rows, columns);
      const Exponentials stored{direct.block, rows.memory, references_};
      const bool rewrites = way == FromExponentials::by_pass;
      if (rewrites) launch(backend, RewriteJob{stored});
      if (!rewrites && chosen_.has_ids()) launch(backend, ClearJob{stored});
      launch(backend, FactorJob{stored, factors_, rewrites, whole.first_column + whole.columns});
      direct.state = rows.memory.state;
      direct.factors = factors_;
    }
    multiply(direct);
    chosen_.scatter(direct.block, direct.factors);
    layer_->add({rows, columns, place.last, direct.block.gradient, scaled_, nullptr,
                 whole.columns > 0 ? direct.factors : nullptr},
                scratch_);
  });
}

}  // namespace kloss::detail
