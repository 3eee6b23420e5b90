#include "linear/stored/source.hpp"

namespace kloss::detail {

GroupHidden::GroupHidden(const HeadSetup& setup, const std::optional<LinearSource>& linear,
                         Arena& arena)
    : backend_(setup.resources.backend), linear_(linear) {
  if (linear && setup.call.skipping.ignored_rows)
    copy_ = take_hidden(arena, setup.blocking.rows, *linear);
}

void GroupHidden::start(const RowGroup& rows) const {
  if (!linear_ || rows.order == nullptr) return;
  launch(backend_, CopyJob{rows.of(linear_->hidden), {copy_}, rows.live.most, linear_->features});
}

LayerBlock GroupHidden::layer(const RowGroup& rows, const Range& columns) const {
  LayerBlock layer = linear_->from_column(columns.first);
  layer.hidden = rows.order != nullptr ? copy_ : layer.hidden.from(rows.first);
  layer.live = rows.live;
  return layer;
}

BlockSource BlockSource::student(const HeadSetup& setup, Arena& arena) {
  return {setup, setup.call.student, setup.shape.student, arena};
}

BlockSource BlockSource::teacher(const HeadSetup& setup, Arena& arena) {
  return {setup, setup.call.teacher, setup.shape.teacher, arena};
}

BlockSource::BlockSource(const HeadSetup& setup, const std::optional<LinearSource>& linear,
                         const Matrix& stored, Arena& arena)
    : backend_(setup.resources.backend),
      gemm_(setup.gemm()),
      linear_(linear),
      hidden_(setup, linear, arena),
      reads_kept_(!setup.work.statistics),
      stored_(stored),
      buffer_{nullptr, 1, stored.type} {
  const Blocking& blocking = setup.blocking;
  if (!linear) {
    // In float32, so that a gradient written over the block is not rounded twice.
    if (&linear == &setup.call.student && setup.call.skipping.ignored_rows)
      buffer_ = take_block(arena, blocking, Type::float32);
    return;
  }
  // If `forward` writes all logits straight to `kept`, it needs no buffer.
  const bool unused = linear->kept_rows == setup.shape.rows && linear->kept &&
                      linear->kept->type == linear->logit_type && !reads_kept_;
  buffer_ = take_block(arena, {unused ? 0 : blocking.rows, blocking.columns}, linear->logit_type);
  unrounded_ = linear->needs_unrounded() ? take_block(arena, blocking, Type::float32) : buffer_;
}

Matrix BlockSource::logits(const Step& step, std::span<char> scratch) const {
  const RowGroup& rows = step.rows;
  const Range& columns = step.columns;
  const auto copy = [&](const Rows& source, const Matrix& target) {
    if (step.is_stored) return;
    launch(backend_, CopyJob{source, {target}, rows.live.most, columns.count});
  };
  if (!linear_) {
    const Rows block = rows.of(stored_.from(0, columns.first));
    if (rows.order == nullptr) return block.matrix;
    copy(block, buffer_);
    return buffer_;
  }
  const bool is_kept = rows.is_kept && linear_->kept;
  const Matrix kept = is_kept ? linear_->kept->from(rows.first, columns.first) : Matrix{};
  const bool is_kept_as_it_is = is_kept && buffer_.type == kept.type;
  const Matrix block = is_kept_as_it_is ? kept : buffer_;
  if (is_kept && reads_kept_) {
    if (!is_kept_as_it_is) copy({kept}, block);
  } else if (!step.is_stored) {
    gemm_.compute_logits(hidden_.layer(rows, columns), columns.count, block,
                         is_kept_as_it_is ? kept : unrounded_, scratch);
    if (is_kept && !is_kept_as_it_is) copy({block}, kept);
  }
  return block;
}

void BlockSource::give_to(Block& block, const Step& step, std::span<char> scratch) const {
  if (linear_) {
    block.teacher = logits(step, scratch);
    return;
  }
  const Rows stored = step.rows.of(stored_.from(0, step.columns.first));
  block.teacher = stored.matrix;
  block.teacher_order = stored.order;
}

}  // namespace kloss::detail
