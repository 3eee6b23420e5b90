// The blocks of a linear call: their sizes, their order and their memory.
#pragma once

#include <algorithm>

#include "linear/linear_call.hpp"
#include "linear/row_order.hpp"

namespace kloss::detail {

/// Blocks are multiples of this, so that each starts on a 16-byte boundary as the first does.
inline constexpr std::int64_t block_granule = 8;

/// What a block of about so many columns is best a multiple of.
std::int64_t column_multiple(std::int64_t columns);

/// The rows of each of `groups` nearly equal groups, in a number that suits GEMM kernels.
std::int64_t rows_per_group(std::int64_t rows, std::int64_t groups);

/// The same for the fewest groups of at most `most` rows.
std::int64_t rows_per_block(std::int64_t rows, std::int64_t most);

/// Even without rows there is one group, which joins the collectives and clears the gradients.
template <class Use>
void for_each_group(const RowGroup& all, std::int64_t most_rows, Use use) {
  const std::int64_t rows = all.count();
  const std::int64_t step = std::min(
      most_rows, rows_per_group(rows, std::max<std::int64_t>(1, divide_up(rows, most_rows))));
  for (std::int64_t index = 0; index == 0 || index * step < rows; ++index) {
    RowGroup group = all.part(Range::part(index, step, rows));
    group.last = (index + 1) * step >= rows;
    use(group);
  }
}

/// And even without columns there is one block. Its place is in the order of the calls.
template <class Use>
void for_each_block(std::int64_t columns, std::int64_t step, Use use, bool backwards = false) {
  const std::int64_t count = columns <= step ? 1 : divide_up(columns, step);
  for (std::int64_t index = 0; index < count; ++index) {
    use(Range::part(backwards ? count - 1 - index : index, step, columns),
        BlockPlace{index == 0, index == count - 1});
  }
}

/// Memory for `blocking`'s logits, with rows that start on the boundaries that GEMMs like.
Matrix take_tile(Arena& arena, const Blocking& blocking, Type type);
/// What the GEMMs on such a tile work in.
std::span<char> take_scratch(Arena& arena, const Gemm& gemm, const Blocking& blocking, Type type);

}  // namespace kloss::detail
