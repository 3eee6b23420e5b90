// Chooses the blocks of a linear call. The choice depends only on what all ranks know.
#pragma once

#include <functional>

#include "linear/linear_call.hpp"

namespace kloss::detail {

/// The rows of each of `groups` nearly equal groups, in a number that suits GEMM kernels.
std::int64_t rows_per_group(std::int64_t rows, std::int64_t groups);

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

 private:
  /// Calls `use` with the narrowest blocking for each number of rows worth trying.
  void for_each_height(const std::function<void(const Blocking&)>& use) const;
  Blocking widened(Blocking blocking, std::size_t budget) const;
  double cost(const Blocking& blocking) const;

  const LinearCall& call_;
  const Block& shape_;
  Work work_;
  bool sharded_;
  bool on_host_;
  Bytes bytes_;
};

}  // namespace kloss::detail
