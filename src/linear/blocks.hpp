// The blocks of a linear call: their sizes, their order and their memory.
#pragma once

#include "backend/arena.hpp"
#include "linear/linear_call.hpp"
#include "linear/resources.hpp"
#include "rows/merge.hpp"

namespace kloss::detail {

/// The largest block of logits that a call materializes at once.
struct Blocking {
  std::int64_t rows;
  std::int64_t columns;
  bool wide_weight_gradient = false;  ///< a 16-bit weight gradient is summed in a float32 copy
  Form form = Form::logits;
};

/// Block sizes are multiples of this, so that every block has the 16-byte alignment of the first.
inline constexpr std::int64_t block_granule = 8;

/// The number that a block of about `columns` columns should be a multiple of.
std::int64_t column_multiple(std::int64_t columns);

/// The rows in each of `groups` nearly equal groups, rounded up to suit GEMM kernels.
std::int64_t rows_per_group(std::int64_t rows, std::int64_t groups);

/// Calls `use(columns, place)` for each block of `step` columns. No columns make one empty block.
template <class Use>
void for_each_block(std::int64_t columns, std::int64_t step, Use use, bool backwards = false) {
  const std::int64_t count = columns <= step ? 1 : divide_up(columns, step);
  for (std::int64_t index = 0; index < count; ++index) {
    use(Range::part(backwards ? count - 1 - index : index, step, columns),
        BlockPlace{index == 0, index == count - 1});
  }
}

/// Memory for one block, with its rows aligned for the fastest GEMM kernels.
Matrix take_block(Arena& arena, const Blocking& blocking, Type type);
/// Memory for some rows of a layer's hidden states.
Matrix take_hidden(Arena& arena, std::int64_t rows, const LayerBlock& layer);
/// The scratch for the GEMMs on such a block.
std::span<char> take_scratch(Arena& arena, const Gemm& gemm, const Blocking& blocking, Type type);

}  // namespace kloss::detail
