#include "linear/source.hpp"

namespace kloss::detail {

Matrix take_tile(Arena& arena, const Blocking& blocking, Type type) {
  // Whole cache lines, unless that would waste much of a narrow block.
  const std::int64_t multiple = blocking.columns < 1024 ? 8 : 64;
  const std::int64_t pitch = round_up(blocking.columns, multiple);
  return {arena.take<char>(blocking.rows * pitch * size_of(type)), pitch, type};
}

BlockSource::BlockSource(const Tools& tools, const std::optional<LinearSource>& linear,
                         const Matrix& stored, bool reordered, bool weight_gradient,
                         const Blocking& blocking, Arena& arena)
    : tools_(tools), linear_(linear), stored_(stored), tile_{nullptr, 1, stored.type} {
  if (!linear) {
    // In float32, so that a gradient written over the block is not rounded twice.
    if (reordered) tile_ = take_tile(arena, blocking, Type::float32);
    return;
  }
  tile_ = take_tile(arena, blocking, linear->logit_type);
  // cuBLAS may round a product to 16 bits before it adds what the result held.
  const bool rounds_twice = linear->bias && tile_.type != Type::float32;
  unrounded_ = rounds_twice ? take_tile(arena, blocking, Type::float32) : tile_;
  if (!reordered && !weight_gradient) return;
  const Type type = linear->hidden.type;
  hidden_ = {arena.take<char>(blocking.rows * linear->features * size_of(type)), linear->features,
             type};
}

CopyJob BlockSource::gather_hidden(const RowGroup& rows) const {
  return {rows.of(linear_->hidden), {hidden_}, rows.count(), linear_->features};
}

void BlockSource::start(const RowGroup& rows) const {
  if (linear_ && rows.order != nullptr) tools_.backend.run(gather_hidden(rows));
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
  if (linear_->bias) copy({linear_->bias->from(0, columns.first)}, unrounded_);
  tools_.gemm.run({.left = {rows.order != nullptr ? hidden_ : rows.of(linear_->hidden).matrix},
                   .right = {linear_->weight.from(columns.first), true},
                   .result = unrounded_,
                   .rows = rows.count(),
                   .columns = columns.count,
                   .inner = linear_->features,
                   .accumulate = linear_->bias.has_value()},
                  scratch);
  if (unrounded_.type != tile_.type) copy({unrounded_}, tile_);
  return tile_;
}

void BlockSource::clean_hidden(const RowGroup& rows) const {
  tools_.backend.run(rows.cleaning(gather_hidden(rows)));
}

}  // namespace kloss::detail
