#pragma once

#include "sweep/arena.hpp"
#include "sweep/backend.hpp"

namespace kloss::detail {

/// Orders the passes that take a block from logits to statistics, to a gradient, or to both.
class Sweeper {
 public:
  /// Takes the memory for blocks up to the size of `largest`.
  Sweeper(const Backend& backend, const Block& largest, Arena& arena);

  void statistics(const Block& block, RowStatistics* rows) const;
  void gradient(const Block& block, RowStatistics* rows) const;
  void both(const Block& block, RowStatistics* rows) const;

 private:
  void round(const Block& block, Pass::Kind kind, RowStatistics* rows) const;

  const Backend& backend_;
  const SweepSchedule& schedule_;
  std::uint32_t* words_;
};

}  // namespace kloss::detail
