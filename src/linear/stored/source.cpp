#include "linear/stored/source.hpp"

namespace kloss::detail {

GroupHidden::GroupHidden(const HeadSetup& setup, const std::optional<LinearSource>& linear,
                         bool has_room, Arena& arena)
    : backend_(setup.resources.backend), linear_(linear) {
  if (linear && (has_room || setup.call.skip_dropped_rows))
    copy_ = take_hidden(arena, setup.blocking.rows, *linear);
}

void GroupHidden::start(const RowGroup& rows) const {
  if (!linear_ || rows.order == nullptr) return;
  launch(backend_, CopyJob{rows.of(linear_->hidden), {copy_}, rows.count(), linear_->features});
}

LayerBlock GroupHidden::layer(const RowGroup& rows, const Range& columns) const {
  LayerBlock layer = linear_->from_column(columns.first);
  layer.hidden = rows.order != nullptr ? copy_ : layer.hidden.from(rows.first);
  return layer;
}

BlockSource BlockSource::student(const HeadSetup& setup, Arena& arena) {
  return {setup, setup.call.student, setup.shape.student, setup.call.weight_gradient.has_value(),
          arena};
}

BlockSource BlockSource::teacher(const HeadSetup& setup, Arena& arena) {
  return {setup, setup.call.teacher, setup.shape.teacher, false, arena};
}

BlockSource::BlockSource(const HeadSetup& setup, const std::optional<LinearSource>& linear,
                         const Matrix& stored, bool weight_gradient, Arena& arena)
    : resources_(setup.resources),
      linear_(linear),
      hidden_(setup, linear, weight_gradient, arena),
      reads_kept_(!setup.work.statistics),
      stored_(stored),
      buffer_{nullptr, 1, stored.type} {
  const Blocking& blocking = setup.blocking;
  if (!linear) {
    const bool exists = &linear == &setup.call.student || setup.shape.spec.has_teacher();
    // In float32, so that a gradient written over the block is not rounded twice.
    if (exists && setup.call.skip_dropped_rows)
      buffer_ = take_block(arena, blocking, Type::float32);
    return;
  }
  // If `forward` writes the logits straight to `kept`, it needs no buffer.
  const bool unused = linear->kept && linear->kept->type == linear->logit_type && !reads_kept_;
  buffer_ = take_block(arena, {unused ? 0 : blocking.rows, blocking.columns}, linear->logit_type);
  unrounded_ = linear->needs_unrounded() ? take_block(arena, blocking, Type::float32) : buffer_;
}

Matrix BlockSource::logits(const Step& step, std::span<char> scratch) const {
  const RowGroup& rows = step.rows;
  const Range& columns = step.columns;
  const auto copy = [&](const Rows& source, const Matrix& target) {
    if (step.is_stored) return;
    launch(resources_.backend, CopyJob{source, {target}, rows.count(), columns.count});
  };
  if (!linear_) {
    const Rows block = rows.of(stored_.from(0, columns.first));
    if (rows.order == nullptr) return block.matrix;
    copy(block, buffer_);
    return buffer_;
  }
  const Matrix kept = linear_->kept.value_or(Matrix{}).from(rows.first, columns.first);
  const bool is_kept_as_it_is = linear_->kept && buffer_.type == kept.type;
  const Matrix block = is_kept_as_it_is ? kept : buffer_;
  if (linear_->kept && reads_kept_) {
    if (!is_kept_as_it_is) copy({kept}, block);
  } else if (!step.is_stored) {
    resources_.gemm.compute_logits(hidden_.layer(rows, columns), rows.count(), columns.count, block,
                                   is_kept_as_it_is ? kept : unrounded_, scratch);
    if (linear_->kept && !is_kept_as_it_is) copy({block}, kept);
  }
  return block;
}

}  // namespace kloss::detail
