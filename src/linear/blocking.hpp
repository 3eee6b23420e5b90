// Chooses the blocks of a linear call. The choice depends only on what all ranks know.
#pragma once

#include <algorithm>
#include <functional>

#include "linear/linear_call.hpp"
#include "linear/row_order.hpp"

namespace kloss::detail {

/// Each group of rows rounds a 16-bit weight gradient once.
inline constexpr std::int64_t most_roundings = 16;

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

/// And even without columns there is one block.
template <class Use>
void for_each_block(std::int64_t columns, std::int64_t step, Use use) {
  const std::int64_t count = columns <= step ? 1 : divide_up(columns, step);
  for (std::int64_t index = 0; index < count; ++index) {
    use(Range::part(index, step, columns), BlockPlace{index == 0, index == count - 1});
  }
}

class BlockPlanner {
 public:
  /// The workspace that a blocking takes.
  using Bytes = std::function<std::size_t(const Blocking&)>;

  BlockPlanner(const LinearCall& call, const Block& shape, Work work, const Tools& tools,
               Bytes bytes);

  /// One block for everything.
  Blocking whole() const;
  std::size_t least_bytes() const;
  /// The fastest, by a model. `budget` is at least `least_bytes()`.
  Blocking choose(std::size_t budget) const;
  /// The fewest, nearly equal blocks of columns that fit with these rows; no columns if none does.
  Blocking widened(Blocking blocking, std::size_t budget) const;

 private:
  /// Calls `use` with the narrowest blocking for each number of rows worth trying.
  void for_each_height(const std::function<void(const Blocking&)>& use) const;
  double cost(const Blocking& blocking) const;

  const LinearCall& call_;
  const Block& shape_;
  Work work_;
  bool sharded_;
  bool on_host_;
  Bytes bytes_;
};

}  // namespace kloss::detail
