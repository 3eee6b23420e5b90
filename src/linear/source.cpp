#include "linear/source.hpp"

namespace kloss::detail {

BlockSource::BlockSource(const Resources& resources, const std::optional<LinearSource>& linear,
                         const Matrix& stored, bool reordered, bool weight_gradient,
                         bool reads_kept, const Blocking& blocking, Arena& arena)
    : resources_(resources),
      linear_(linear),
      reads_kept_(reads_kept),
      stored_(stored),
      buffer_{nullptr, 1, stored.type} {
  if (!linear) {
    // In float32, so that a gradient written over the block is not rounded twice.
    if (reordered) buffer_ = take_block(arena, blocking, Type::float32);
    return;
  }
  // If `forward` writes the logits straight to `kept`, it needs no buffer.
  const bool unused = linear->kept && linear->kept->type == linear->logit_type && !reads_kept;
  buffer_ = take_block(arena, {unused ? 0 : blocking.rows, blocking.columns}, linear->logit_type);
  // cuBLAS may round a product to 16 bits before it adds what the result held.
  const bool rounds_twice = linear->bias && buffer_.type != Type::float32;
  unrounded_ = rounds_twice ? take_block(arena, blocking, Type::float32) : buffer_;
  if (!reordered && !weight_gradient) return;
  const Type type = linear->hidden.type;
  hidden_ = {arena.take<char>(blocking.rows * linear->features * size_of(type)), linear->features,
             type};
}

void BlockSource::start(const RowGroup& rows) const {
  if (!linear_ || rows.order == nullptr) return;
  launch(resources_.backend,
         CopyJob{rows.of(linear_->hidden), {hidden_}, rows.count(), linear_->features});
}

Matrix BlockSource::logits(const RowGroup& rows, const Range& columns,
                           std::span<char> scratch) const {
  const auto copy = [&](const Rows& source, const Matrix& target) {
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
    return block;
  }
  const Matrix unrounded = is_kept_as_it_is ? kept : unrounded_;
  if (linear_->bias) copy({linear_->bias->from(0, columns.first)}, unrounded);
  resources_.gemm.run({.left = {rows.order != nullptr ? hidden_ : rows.of(linear_->hidden).matrix},
                       .right = {linear_->weight.from(columns.first), true},
                       .result = unrounded,
                       .rows = rows.count(),
                       .columns = columns.count,
                       .inner = linear_->features,
                       .accumulate = linear_->bias.has_value(),
                       .allow_tf32 = linear_->allow_tf32},
                      scratch);
  if (unrounded.type != block.type) copy({unrounded}, block);
  if (linear_->kept && !is_kept_as_it_is) copy({block}, kept);
  return block;
}

}  // namespace kloss::detail
