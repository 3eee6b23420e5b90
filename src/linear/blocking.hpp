// Chooses the blocks of a linear call. The choice depends only on what all ranks know.
#pragma once

#include <functional>

#include "linear/blocks.hpp"

namespace kloss::detail {

/// Each group of rows rounds a 16-bit weight gradient once.
inline constexpr std::int64_t most_roundings = 16;

class BlockPlanner {
 public:
  /// The workspace that a blocking takes.
  using Bytes = std::function<std::size_t(const Blocking&)>;

  BlockPlanner(const LinearCall& call, const Block& shape, Work work, const Tools& tools,
               bool epilogue, Bytes bytes);

  /// One block for everything.
  Blocking whole() const;
  std::size_t least_bytes() const;
  /// The fastest, by a model. `budget` is at least `least_bytes()`.
  Blocking choose(std::size_t budget) const;
  /// The fewest blocks of columns that fit with these rows; no columns if none does. They are
  /// nearly equal, unless a wider first one saves work.
  Blocking widened(Blocking blocking, std::size_t budget) const;

 private:
  /// Calls `use` with the narrowest blocking for each number of rows worth trying.
  void for_each_height(const std::function<void(const Blocking&)>& use) const;
  /// Whether the first block of some rows is made only once, however many they have.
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
