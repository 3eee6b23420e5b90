// How a call is cut into blocks within the workspace budget, and where it keeps what.
#pragma once

#include <variant>
#include <vector>

#include "api/call.hpp"
#include "linear/blocked_sweep.hpp"
#include "linear/blocking.hpp"
#include "linear/epilogue_sweep.hpp"

namespace kloss::detail {

/// Holds 4096 rows of 16-bit exponentials at a vocabulary of 128K, where row blocks reach full
/// speed.
inline constexpr std::size_t default_budget = std::size_t{1100} << 20;

/// It holds no address, so every call with the same key can use it.
struct Plan {
  std::vector<double> key;
  Blocking blocking{};
  std::size_t bytes = 0;
  std::uint32_t digest = 0;  ///< of a sharded call; see Agreement::digest
};

/// The budget, and all that a request says but where its arrays are and what they hold.
std::vector<double> plan_key(const Request& request, std::optional<std::size_t> budget);

class Planner {
 public:
  /// A call's memory, and what sweeps its logits.
  struct Parts {
    RowMemory rows;
    Chooser chooser;
    std::variant<Sweeper, BlockedSweep, EpilogueSweep> sweep;
  };

  Planner(const Call& call, const Tools& tools, const Ranks* ranks);

  /// Throws std::invalid_argument if no blocking fits the budget. All ranks choose alike.
  Plan plan(const Checker& checker, std::optional<std::size_t> budget) const;
  Parts lay_out(const Blocking& blocking, Arena& arena) const;

 private:
  BlockPlanner block_planner(bool epilogue) const;
  /// The fastest blocking, or the least bytes and no blocking if the budget is below those.
  std::pair<std::optional<Blocking>, std::size_t> fit(bool epilogue,
                                                      std::optional<std::size_t> budget) const;
  Plan with(const Blocking& blocking) const;

  const Call& call_;
  Tools tools_;
  Block shape_;  ///< the call's block, as wide and as ill aligned as any rank's can be
};

}  // namespace kloss::detail
