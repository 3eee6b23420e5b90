// The ranks that share a vocabulary, as one of them sees the others.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "kloss/communicator.hpp"

namespace kloss::detail {

/// What each rank tells the others when its context is made.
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
  std::vector<std::optional<std::size_t>> first_budgets{};  ///< what each context was made with
  bool all_have_epilogue = true;

  const RankShare& own() const { return shares.at(communicator.rank()); }

  /// Asking for any rank's first budget gives the least of the first budgets. So the answer depends
  /// on `asked` alone, and not on which rank asks.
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
