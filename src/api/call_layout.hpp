// Where a call keeps what, within the workspace budget.
#pragma once

#include <variant>

#include "api/call.hpp"
#include "linear/blocked_sweep.hpp"

namespace kloss::detail {

class CallLayout {
 public:
  struct Parts {
    RowMemory rows;
    std::variant<Sweeper, BlockedSweep> sweep;
  };

  /// Throws std::invalid_argument if no schedule fits the budget. All ranks choose alike.
  CallLayout(std::string_view verb, const Call& call, const Tools& tools, const Ranks* ranks,
             std::optional<std::size_t> budget);

  std::size_t bytes() const { return bytes(blocking_); }
  Parts place(void* workspace, SharedState* state) const;

 private:
  std::size_t bytes(const Blocking& blocking) const;
  Parts lay_out(const Blocking& blocking, Arena& arena) const;

  const Call& call_;
  Tools tools_;
  Block shape_;
  Blocking blocking_{};
};

}  // namespace kloss::detail
