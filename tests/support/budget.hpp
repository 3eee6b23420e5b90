// Workspace budgets between the least that a problem needs and the most that it can use. `Calls` is
// a StoredProblem, or anything else with `call(context)`.
#pragma once

#include "support/machine.hpp"
#include "support/stored_problem.hpp"

namespace kloss::test {

template <class Calls>
std::size_t bytes_within(std::size_t budget, const Place& place, const Calls& stored,
                         ContextOptions options = {}) {
  options.workspace_budget = budget;
  Context context = make_context(place, options);
  return context.workspace_bytes([&] { stored.call(context); });
}

/// Follows the refusals' advice until there is none.
template <class Calls>
std::size_t least_budget(const Place& place, const Calls& stored,
                         const ContextOptions& options = {}) {
  for (std::size_t budget = 0;;) {
    try {
      bytes_within(budget, place, stored, options);
      return budget;
    } catch (const std::invalid_argument& error) {
      const std::string message = error.what();
      if (message.find("needs at least ") == std::string::npos) throw;
      budget = std::stoull(message.substr(message.rfind(' ')));
    }
  }
}

/// `share` runs from 0, the least, to 1, which holds all logits at once.
template <class Calls>
std::size_t budget_for(double share, const Place& place, const Calls& stored,
                       const ContextOptions& options = {}) {
  const std::size_t least = least_budget(place, stored, options);
  const std::size_t most = bytes_within(std::size_t{1} << 50, place, stored, options);
  return least + static_cast<std::size_t>(share * static_cast<double>(most - least));
}

}  // namespace kloss::test
