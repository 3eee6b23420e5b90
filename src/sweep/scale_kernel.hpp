#pragma once

#include "lanes/team.hpp"
#include "sweep/row_jobs.hpp"
#include "terms/objective.hpp"

namespace kloss::detail {

/// Launched as one team.
template <class Space>
struct ScaleKernel {
  /// float16 ends at 2^16.
  static constexpr int top_exponent = 15;
  /// Keeps the scale and its inverse normal.
  static constexpr int most_shift = 100;

  ScaleJob job;

  KLOSS_INLINE void operator()(const typename Team<Space>::Member& member) const {
    Team<Space> team(member);
    const RowMemory& memory = job.memory;
    SharedState& state = *memory.state;
    float largest = 0;
    for (std::int64_t row = team.rank(); row < memory.rows; row += team.size()) {
      const RowTask& task = memory.tasks[row];
      if (task.skipped()) continue;
      const Statistics<float>& statistics = memory.statistics[row];
      const float bound =
          RowGradient(job.plan, task.label, statistics, task.factors(state.denominators))
              .bound(statistics);
      if (bound < infinity) largest = Greatest{}(largest, bound);
    }
    team.fold([&](auto combine) { combine(Greatest{}, largest); });
    if (team.rank() != 0) return;
    int exponent = 0;
    frexpf(largest, &exponent);
    const int shift = Least{}(Greatest{}(top_exponent - exponent, -most_shift), +most_shift);
    state.denominators.gradient_scale = ldexpf(1, shift);
    state.unscale = {ldexpf(1, -shift), 0, 1};
  }
};

}  // namespace kloss::detail
