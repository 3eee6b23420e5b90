// How a call is cut into blocks within the workspace budget, and how that is laid out.
#pragma once

#include <variant>
#include <vector>

#include "api/call.hpp"
#include "linear/blocking.hpp"
#include "linear/head_loop.hpp"
#include "linear/sparse/sparse_head.hpp"
#include "sweep/sweeper.hpp"

namespace kloss::detail {

/// A plan holds no address, so every call with the same key can use it.
struct Plan {
  std::vector<double> key;
  Blocking blocking{};
  std::size_t bytes = 0;
  std::uint32_t digest = 0;  ///< of a sharded call; see Agreement::digest
};

struct Budget {
  std::optional<std::size_t> bytes;  ///< the default if absent
  /// Memory that the binding holds for the call. It counts as far as the call can spare it.
  std::size_t held = 0;
};

/// The budget, and everything in a request except its arrays' addresses and contents.
std::vector<double> plan_key(const Request& request, const Budget& budget);

class Planner {
 public:
  /// A call's memory, and what sweeps its logits.
  struct Parts {
    RowMemory rows;
    ChosenSteps chosen;
    std::variant<Sweeper, HeadLoop, SparseHead> sweep;
  };

  Planner(const Call& call, const Resources& resources, const Ranks* ranks);

  /// Throws std::invalid_argument if no blocking fits the budget. All ranks choose alike.
  Plan plan(const Checker& checker, const Budget& given) const;
  Parts lay_out(const Blocking& blocking, Arena& arena) const;

 private:
  BlockPlanner block_planner(Form form) const;
  /// One for each form that may serve the call.
  std::vector<BlockPlanner> block_planners() const;
  /// The fastest blocking within the budget, if there is one, and the least workspace of any.
  std::pair<std::optional<Blocking>, std::size_t> fit(const Budget& given) const;
  Plan with(const Blocking& blocking) const;

  const Call& call_;
  Resources resources_;
  Block shape_;  ///< the call's block, with the greatest width and least alignment of any rank
};

}  // namespace kloss::detail
