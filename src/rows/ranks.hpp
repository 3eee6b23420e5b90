// What each rank of a sharded vocabulary knows about the others.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "kloss/communicator.hpp"

namespace kloss::detail {

/// A rank that has one kind of producer can also use the kinds before it.
enum class ProducerKind { none, portable, fused };

/// The columns that one rank holds.
struct RankShare {
  std::int64_t start;
  std::int64_t width;

  /// How many of its columns are not padding.
  int columns(std::int64_t vocab_size) const {
    return static_cast<int>(std::clamp<std::int64_t>(vocab_size - start, 0, width));
  }
};

struct Ranks {
  Communicator& communicator;
  std::vector<RankShare> shares{};
  std::int64_t total_width = 0;
  std::vector<std::optional<std::size_t>> first_budgets{};  ///< each rank's, at its set-up
  ProducerKind producer = ProducerKind::fused;              ///< the least of any rank

  const RankShare& own() const { return shares.at(communicator.rank()); }

  /// If `asked` is any rank's first budget, returns the least of the first budgets; otherwise
  /// `asked`. The result does not depend on which rank calls this, so all ranks plan alike.
  std::optional<std::size_t> budget_for(std::optional<std::size_t> asked) const {
    if (std::ranges::count(first_budgets, asked) == 0) return asked;
    std::optional<std::size_t> least;
    for (const auto& budget : first_budgets) {
      if (budget && (!least || *budget < *least)) least = budget;
    }
    return least;
  }
};

}  // namespace kloss::detail
