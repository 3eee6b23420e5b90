#pragma once

#include "lanes/small_teams.hpp"
#include "sweep/row_jobs.hpp"
#include "terms/row.hpp"

namespace kloss::detail {

/// Launched as one team.
struct ScaleKernel {
  /// float16 ends at 2^16.
  static constexpr int top_exponent = 15;
  /// Keeps the scale and its inverse normal.
  static constexpr int most_shift = 100;

  ScaleJob job;

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const RowMemory& memory = job.memory;
    SharedState& state = *memory.state;
    float largest = 0;
    const auto add = [&](int row, float& so_far) {
      const RowTask& task = memory.tasks[row];
      if (task.skipped()) return;
      const Statistics<float> statistics =
          job.before_statistics ? of_one_column() : memory.statistics[row].load(job.spec);
      const float bound = Row(spec_of_row(job.spec, task.temperatures), task.label, statistics)
                              .gradient_bound(task.factors(state.denominators));
      if (bound < infinity) so_far = Greatest{}(so_far, bound);
      if (task.chosen.bound < infinity) so_far = Greatest{}(so_far, task.chosen.bound);
    };
    reduce_in_team(team, static_cast<int>(memory.rows), add, Kokkos::Max<float>(largest));
    if (team.team_rank() != 0) return;
    int exponent = 0;
    frexpf(Greatest{}(largest, 0.0F), &exponent);
    const int shift = Least{}(Greatest{}(top_exponent - exponent, -most_shift), +most_shift);
    state.denominators.gradient_scale = ldexpf(1, shift);
    state.unscale = {ldexpf(1, -shift), 0, 1};
  }

  /// No column's probability can be higher.
  KLOSS_INLINE Statistics<float> of_one_column() const {
    const float classes =
        job.spec.uniform_share > 0 ? (1 - job.spec.label_share) / job.spec.uniform_share : 0;
    return {.student_sum = 1, .weight_sum = classes, .soft_sum = 1, .teacher_sum = 1};
  }
};

}  // namespace kloss::detail
