// Blocks of bfloat16 exponentials, which equal the gradient up to a factor for each row. This form
// serves a bfloat16 student without a dense teacher. For the statistics alone, it stores nothing.
//
// If some row's gradient cannot be had as such a product, a flag on the device is set. A fused
// producer then recomputes the block's logits, and writes their gradient. The portable producer has
// stored each row within range, so a kernel rewrites its exponentials instead.
#include "linear/producer/tiles.hpp"
#include "linear/stored/exponential_jobs.hpp"
#include "linear/stored/source.hpp"

namespace kloss::detail {
namespace {

class ExponentialForm final : public StoredForm {
 public:
  ExponentialForm(const HeadSetup& setup, Arena& arena)
      : StoredForm(setup),
        student_(*setup.call.student),
        is_fused_(setup.resources.producer->is_fused()),
        has_exponentials_(student_.kept || (setup.work.gradient &&
                                            setup.call.can_store_exponentials(setup.shape.spec))) {
    const std::int64_t rows = setup.blocking.rows;
    const bool whole_rows = setup.has_whole_rows();
    if (setup.chosen.finds_top_k()) logits_ = take_block(arena, setup.blocking, Type::float32);
    references_ = arena.take<float>(has_exponentials_ ? rows : 0);
    if (setup.work.gradient) {
      factors_ = arena.take<float>(has_exponentials_ ? rows : 0);
      if (!student_.kept) exponentials_ = take_block(arena, setup.blocking, Type::bfloat16);
    }
    // With several blocks of columns, the next block needs the copy of the hidden states again. So
    // that copy comes before the memory that the gradient's GEMMs reuse.
    if (!whole_rows) hidden_.emplace(setup, setup.call.student, arena);
    const Arena before_tiles = arena;
    // The portable producer needs its tiles' statistics whenever it stores exponentials.
    const bool has_parts =
        setup.work.statistics || (!is_fused_ && student_.kept_rows < setup.shape.rows);
    tiles_.emplace(setup.resources, student_, has_parts ? &setup.shape.spec : nullptr,
                   setup.blocking, setup.work.statistics && !whole_rows, arena);
    if (whole_rows) hidden_.emplace(setup, setup.call.student, arena);
    if (setup.work.gradient)
      take_gradient_memory(arena, before_tiles, Type::bfloat16, whole_rows || is_fused_);
  }

  void start(const Block& whole, const RowGroup& rows) const override {
    hidden_->start(rows);
    tiles_->start(rows.memory);
    if (!stores(rows)) return;
    const Range all{0, whole.columns};
    launch(backend(), ReferenceJob{rows.block_of(whole, all), hidden_->layer(rows, all),
                                   setup_.chosen.ids(), references_, rows.memory.state});
  }

  void round(const Step& step, Pass::Kind kind) const override {
    Production first = production(step, kind);
    // Only the last block's exponentials stay: each block overwrites those of the block before.
    if (stores(step.rows) && step.place.last) first.references = references_;
    first.logits = logits_;
    tiles_->run(first);
    tiles_->merge(first.block, step.rows.memory, step.place);
    Block with_logits = first.block;
    with_logits.student = logits_;
    // A top-k reads only the narrow tiles with the highest maxima, unless those leave out columns.
    const bool sets_aside = first.block.spec.labels || first.block.spec.sums_tail;
    setup_.chosen.after_first_round(
        with_logits, step.rows.memory, step.place,
        is_fused_ && !sets_aside ? Tiles{tiles_->parts(first.block), tiles_->tiling().columns}
                                 : Tiles{});
    if (first.references != nullptr) rebase(first.block, step.rows);
  }

  GradientValues gradient(const Step& step, bool entropy_gradient) const override {
    Production direct = production(step, Pass::gradient);
    const Block& block = direct.block;
    const FromExponentials way = from_exponentials(block.spec, entropy_gradient);
    if (way == FromExponentials::not_at_all) {
      tiles_->run(direct);
      setup_.chosen.scatter(block);
      return {block.gradient};
    }
    if (!step.rows.is_kept && !step.is_stored) recompute(step);
    const Exponentials stored = exponentials_in(block, step.rows);
    const bool rewrites = way == FromExponentials::by_pass;
    if (rewrites) launch(backend(), RewriteJob<false>{stored, factors_});
    if (!rewrites && setup_.chosen.has_ids()) launch(backend(), ClearJob{stored});
    if (is_fused_ || !rewrites) {
      const int end_column = step.whole.first_column + step.whole.columns;
      launch(backend(), FactorJob{stored, factors_, rewrites, end_column});
      direct.state = step.rows.memory.state;
      direct.factors = factors_;
      is_fused_ ? tiles_->run(direct) : launch(backend(), RewriteJob<true>{stored, factors_});
    }
    setup_.chosen.scatter(block, factors_);
    return {block.gradient, nullptr, step.whole.columns > 0 ? factors_ : nullptr};
  }

 private:
  bool stores(const RowGroup& rows) const {
    return has_exponentials_ && (rows.is_kept || setup_.work.gradient);
  }

  Production production(const Step& step, Pass::Kind kind) const {
    Block block = step.rows.block_of(step.whole, step.columns);
    // The kept rows come first, so the groups after them can reuse their memory.
    block.student = block.gradient =
        student_.kept.value_or(exponentials_).from(step.rows.is_kept ? step.rows.first : 0);
    return {hidden_->layer(step.rows, step.columns),
            block,
            {kind, step.rows.memory.statistics, tiles_->words()}};
  }

  Exponentials exponentials_in(const Block& block, const RowGroup& rows) const {
    return {block, rows.memory, references_, !is_fused_};
  }

  /// Brings the portable producer's tiles to one scale for each row.
  void rebase(const Block& block, const RowGroup& rows) const {
    if (is_fused_) return;
    launch(backend(),
           RebaseJob{exponentials_in(block, rows), tiles_->parts(block), tiles_->tiling().columns});
  }

  void recompute(const Step& step) const {
    Production again = production(step, Pass::first_round);
    again.references = references_;
    again.block.chosen.logits = nullptr;
    LossSpec& spec = again.block.spec;
    if (is_fused_) {
      again.pass.words = nullptr;
      again.block.chosen = {};
      spec.entropy = spec.smoothed = spec.argmax = spec.sums_tail = false;
      spec.top_k = Divergence::none;
    }
    tiles_->run(again);
    rebase(again.block, step.rows);
  }

  const LinearSource& student_;
  bool is_fused_;
  bool has_exponentials_;  ///< this call stores them, or finds them in LinearSource::kept
  std::optional<GroupHidden> hidden_;
  std::optional<TileRunner> tiles_;
  Matrix exponentials_;
  Matrix logits_;  ///< for a top-k
  float* references_ = nullptr;
  float* factors_ = nullptr;
};

}  // namespace

std::unique_ptr<StoredForm> make_exponential_form(const HeadSetup& setup, Arena& arena) {
  return std::make_unique<ExponentialForm>(setup, arena);
}

}  // namespace kloss::detail
