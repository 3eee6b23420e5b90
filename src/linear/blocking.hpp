// Chooses the blocks of a linear call. The choice depends only on what all ranks know.
#pragma once

#include <functional>

#include "linear/blocks.hpp"

namespace kloss::detail {

class BlockPlanner {
 public:
  /// The workspace that a blocking takes.
  using Bytes = std::function<std::size_t(const Blocking&)>;

  BlockPlanner(const LinearCall& call, const Block& shape, Work work, const Resources& resources,
               bool epilogue, Bytes bytes);

  /// One block for everything.
  Blocking whole() const;
  std::size_t least_bytes() const;
  /// The fastest blocking, by a cost model. `budget` is at least `least_bytes()`.
  Blocking choose(std::size_t budget) const;
  /// `blocking` with the fewest blocks of columns that fit, or with 0 columns if none fits. The
  /// blocks are nearly equal, unless a wider first block saves work.
  Blocking widened(Blocking blocking, std::size_t budget) const;

 private:
  /// Calls `use` with the narrowest blocking for each number of rows worth trying.
  void for_each_height(const std::function<void(const Blocking&)>& use) const;
  /// Whether a group's first block stays from the statistics to the gradient, and is not
  /// recomputed.
  bool reuses_first_block() const;
  double cost(const Blocking& blocking) const;

  const LinearCall& call_;
  const Block& shape_;
  Work work_;
  bool sharded_;
  bool on_host_;
  bool epilogue_;
  Bytes bytes_;
};

}  // namespace kloss::detail
