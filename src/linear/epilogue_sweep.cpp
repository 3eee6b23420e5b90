#include "linear/epilogue_sweep.hpp"

#include "linear/blocks.hpp"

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

EpilogueSweep::EpilogueSweep(const Tools& tools, const LinearCall& call, const Chooser& chooser,
                             const Block& shape, Work work, const Blocking& blocking, Arena& arena)
    : tools_(tools),
      call_(call),
      work_(work),
      blocking_(blocking),
      has_exponentials_(call.student->kept ||
                        (work.gradient && call.exponentials_suffice(shape.spec))),
      order_(tools.backend, call.skip_dropped_rows, shape.rows, arena),
      merger_(tools.backend, work.statistics ? tools.communicator : nullptr,
              with_rows(shape, blocking.rows), work.statistics && blocking.columns < shape.columns,
              arena),
      chooser_(chooser) {
  const std::int64_t rows = blocking.rows;
  const std::int64_t features = call.student->features;
  const auto hidden_states = [&](bool needed) {
    return Matrix{arena.take<bfloat16>(needed ? rows * features : 0), features, Type::bfloat16};
  };
  gathered_ = hidden_states(call.skip_dropped_rows);
  if (chooser.selects()) logits_ = take_tile(arena, blocking, Type::float32);
  references_ = arena.take<float>(has_exponentials_ ? rows : 0);
  factors_ = arena.take<float>(has_exponentials_ && work.gradient ? rows : 0);
  const std::int64_t words =
      work.statistics ? rows * word_count(shape.spec, Fields::first_round) : 0;
  folded_words_ =
      arena.take<std::uint32_t>(words * std::min(most_folds, tiles_in(blocking.columns)));

  // The tiles' statistics are done with before the hidden gradient is summed. With whole rows, that
  // is done with before the hidden states are scaled. So one piece of memory serves them all.
  const bool whole_rows = call.student->kept || blocking.columns >= shape.columns;
  const bool sums = LayerGradient::sums_by_group(tools, call);
  const bool scales_there = whole_rows && call.weight_gradient;
  tile_words_ = arena.take<std::uint32_t>(
      std::max(words * tiles_in(blocking.columns), sums           ? rows * features
                                                   : scales_there ? rows * features / 2
                                                                  : 0));
  if (!work.gradient) return;
  scaled_ = hidden_states(!whole_rows && call.weight_gradient);
  if (scales_there) scaled_.data = tile_words_;
  if (!call.student->kept) tile_ = take_tile(arena, blocking, Type::bfloat16);
  scratch_ = take_scratch(arena, tools.gemm, blocking, Type::bfloat16);
  layer_.emplace(tools, call, shape, blocking, reinterpret_cast<float*>(tile_words_), arena);
}

void EpilogueSweep::run(const Block& whole, const RowMemory& memory) const {
  const RowOrder::Groups groups = order_.arrange(memory, !work_.statistics);
  for_each_group(groups.kept, blocking_.rows, [&](const RowGroup& rows) {
    if (rows.order != nullptr) {
      tools_.backend.run(CopyJob{
          rows.of(call_.student->hidden), {gathered_}, rows.count(), call_.student->features});
    }
    if (has_exponentials_) {
      const EpilogueProduct all = product(whole, rows, {0, whole.columns}, Pass::first_round);
      tools_.backend.run(
          ReferenceJob{all.block, all.layer, chooser_.ids(), references_, memory.state});
    }
    work_.statistics ? statistics(whole, rows)
                     : chooser_.weigh(rows.block_of(whole, {}), rows.memory);
    if (work_.gradient) gradient(whole, rows);
  });
  if (work_.statistics) {
    chooser_.weigh(groups.left_out.block_of(whole, {}), groups.left_out.memory);
    order_.restore(memory);
  }
  if (layer_) layer_->finish(whole, groups);
}

EpilogueProduct EpilogueSweep::product(const Block& whole, const RowGroup& rows,
                                       const Range& columns, Pass::Kind kind) const {
  const LinearSource& source = *call_.student;
  Block block = rows.block_of(whole, columns);
  block.student = block.gradient =
      source.kept ? source.kept->from(rows.first, columns.first) : tile_;
  return {{rows.order != nullptr ? gathered_ : source.hidden.from(rows.first),
           source.weight.from(columns.first), source.bias.value_or(Matrix{}).from(0, columns.first),
           static_cast<int>(source.features)},
          source.logit_type != Type::float32,
          block,
          {kind, rows.memory.statistics, tile_words_}};
}

void EpilogueSweep::multiply(const EpilogueProduct& product) const {
  if (product.block.rows > 0 && product.block.columns > 0) tools_.epilogue->run(product);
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
      tools_.backend.run(FoldJob{parts, rows.memory.tasks, rows.count(), group, folded_words_});
      parts.words = folded_words_;
      parts.count = divide_up(parts.count, group);
    }
    merger_.merge(parts, rows.memory, place);
    first.block.student = logits_;
    // A tile's maximum leaves out the set-aside columns, which a top-k must see.
    const bool sets_aside = whole.spec.labels || whole.spec.sums_tail;
    chooser_.complete(first.block, rows.memory, place,
                      sets_aside ? Tiles{} : Tiles{tiles, epilogue_tile_columns});
  };
  // Backwards leaves the tile with the block that the gradient starts with. A top-k, which never
  // comes with a gradient, needs rising columns.
  for_each_block(whole.columns, blocking_.columns, add, work_.gradient);
}

void EpilogueSweep::exponentials(const Block& whole, const RowGroup& rows,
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

void EpilogueSweep::gradient(const Block& whole, const RowGroup& rows) const {
  const bool kept = call_.student->kept.has_value();
  const std::int64_t step = kept ? whole.columns : blocking_.columns;
  for_each_block(whole.columns, step, [&](const Range& columns, BlockPlace place) {
    EpilogueProduct direct = product(whole, rows, columns, Pass::gradient);
    if (call_.exponentials_suffice(whole.spec)) {
      if (!kept && !(work_.statistics && place.first)) exponentials(whole, rows, columns);
      tools_.backend.run(ExponentialsJob{direct.block, rows.memory, references_, factors_,
                                         call_.rewrites(whole.spec),
                                         whole.first_column + whole.columns});
      direct.state = rows.memory.state;
      direct.factors = factors_;
    }
    multiply(direct);
    chooser_.patch(direct.block, direct.factors);
    layer_->add({rows, columns, place.last, direct.block.gradient, scaled_, nullptr,
                 whole.columns > 0 ? direct.factors : nullptr},
                scratch_);
  });
}

}  // namespace kloss::detail
