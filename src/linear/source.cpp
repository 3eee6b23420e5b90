#include "linear/source.hpp"

namespace kloss::detail {

BlockSource::BlockSource(const Tools& tools, const std::optional<LinearSource>& linear,
                         const Matrix& stored, bool reordered, bool weight_gradient,
                         bool finds_kept, const Blocking& blocking, Arena& arena)
    : tools_(tools),
      linear_(linear),
      finds_kept_(finds_kept),
      stored_(stored),
      tile_{nullptr, 1, stored.type} {
  if (!linear) {
    // In float32, so that a gradient written over the block is not rounded twice.
    if (reordered) tile_ = take_tile(arena, blocking, Type::float32);
    return;
  }
  // Logits that go straight to where they are kept need a tile only for their gradient.
  const bool unused = linear->kept && linear->kept->type == linear->logit_type && !finds_kept;
  tile_ = take_tile(arena, {unused ? 0 : blocking.rows, blocking.columns}, linear->logit_type);
  // cuBLAS may round a product to 16 bits before it adds what the result held.
  const bool rounds_twice = linear->bias && tile_.type != Type::float32;
  unrounded_ = rounds_twice ? take_tile(arena, blocking, Type::float32) : tile_;
  if (!reordered && !weight_gradient) return;
  const Type type = linear->hidden.type;
  hidden_ = {arena.take<char>(blocking.rows * linear->features * size_of(type)), linear->features,
             type};
}

void BlockSource::start(const RowGroup& rows) const {
  if (!linear_ || rows.order == nullptr) return;
  tools_.backend.run(CopyJob{rows.of(linear_->hidden), {hidden_}, rows.count(), linear_->features});
}

Matrix BlockSource::logits(const RowGroup& rows, const Range& columns,
                           std::span<char> scratch) const {
  const auto copy = [&](const Rows& source, const Matrix& target) {
    tools_.backend.run(CopyJob{source, {target}, rows.count(), columns.count});
  };
  if (!linear_) {
    const Rows block = rows.of(stored_.from(0, columns.first));
    if (rows.order == nullptr) return block.matrix;
    copy(block, tile_);
    return tile_;
  }
  const Matrix kept = linear_->kept.value_or(Matrix{}).from(rows.first, columns.first);
  const bool is_kept_as_it_is = linear_->kept && tile_.type == kept.type;
  const Matrix block = is_kept_as_it_is ? kept : tile_;
  if (linear_->kept && finds_kept_) {
    if (!is_kept_as_it_is) copy({kept}, block);
    return block;
  }
  const Matrix unrounded = is_kept_as_it_is ? kept : unrounded_;
  if (linear_->bias) copy({linear_->bias->from(0, columns.first)}, unrounded);
  tools_.gemm.run({.left = {rows.order != nullptr ? hidden_ : rows.of(linear_->hidden).matrix},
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
