// Chooses the blocks of a linear call. The choice depends only on what all ranks know.
#pragma once

#include <functional>

#include "linear/blocks.hpp"

namespace kloss::detail {

/// This holds 4096 rows of 16-bit exponentials at a vocabulary of 128K, which is enough for a GPU's
/// GEMMs to reach their full speed.
inline constexpr std::size_t device_budget = std::size_t{1100} << 20;

/// Chooses among the blockings of one Form.
class BlockPlanner {
 public:
  /// The workspace that a blocking takes.
  using Bytes = std::function<std::size_t(const Blocking&)>;

  BlockPlanner(const LinearCall& call, const Block& shape, Work work, const Resources& resources,
               Form form, Bytes bytes);

  /// One block for everything.
  Blocking whole() const;
  /// Groups of `rows` rows, with as few columns as the form allows.
  Blocking narrowest(std::int64_t rows) const;
  std::size_t least_bytes() const;
  /// The budget that suits the call, unless its minimum is near that or higher.
  std::size_t default_budget() const;
  /// An estimate of the time, in units of one GEMM over the whole call.
  double cost(const Blocking& blocking) const;
  /// The blocking of the lowest cost. `budget` is at least `least_bytes()`.
  Blocking choose(std::size_t budget) const;
  /// `blocking` with the fewest blocks of columns that fit, or with 0 columns if none fits. The
  /// blocks are nearly equal, unless a wider first block saves work.
  Blocking widened(Blocking blocking, std::size_t budget) const;

 private:
  /// The most rows in a group.
  std::int64_t tallest() const;
  Blocking with_rows(std::int64_t rows, std::int64_t columns) const;
  /// Calls `use` with the narrowest blocking for each number of rows worth trying.
  void for_each_height(const std::function<void(const Blocking&)>& use) const;
  bool needs_whole_rows() const;
  /// Whether each group of rows rounds the weight's gradient to 16 bits.
  bool rounds_weight_gradient() const;
  /// The rounds, and the gradient.
  int passes() const;
  /// The bytes that are written and read for each logit, from its GEMM to its gradient.
  double bytes_per_logit() const;

  const LinearCall& call_;
  const Block& shape_;
  Work work_;
  const Resources& resources_;
  bool on_host_;
  Form form_;
  Bytes bytes_;
};

/// A call whose minimum workspace m exceeds half of its default budget gets m + min(m, 1100 MiB).
std::size_t with_room_above(std::size_t least, std::size_t default_budget);

}  // namespace kloss::detail
