#pragma once

#include "rows/row_memory.hpp"

namespace kloss::detail {

/// Sets the gradient's scale to the power of two that brings the largest possible element of these
/// rows near the top of float16's range. Unscaled, a typical element would underflow.
struct GradientScaleJob {
  static constexpr const char* label = "kloss::gradient_scale";
  static constexpr int top_exponent = 15;  ///< float16 overflows at 2^16
  static constexpr int most_shift = 100;   ///< keeps the scale and its inverse normal floats

  LossSpec spec;
  RowMemory memory;
  bool has_statistics;

  static TeamGrid teams() { return {1}; }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    SharedState& state = *memory.state;
    const float largest = team.greatest(static_cast<int>(memory.rows), 0, [&](int row, float& max) {
      const RowTask& task = memory.tasks[row];
      if (task.skipped()) return;
      const Statistics<float> statistics =
          has_statistics ? memory.statistics[row].load(spec) : worst_case();
      const float bound = Row(spec_of_row(spec, task.temperatures), task.label, statistics)
                              .gradient_bound(task.factors(state.denominators));
      if (bound < infinity) max = Greatest{}(max, bound);
      if (task.chosen.bound < infinity) max = Greatest{}(max, task.chosen.bound);
    });
    if (team.team_rank() != 0) return;
    int exponent = 0;
    frexpf(largest, &exponent);
    const int shift = Least{}(Greatest{}(top_exponent - exponent, -most_shift), +most_shift);
    state.denominators.gradient_scale = ldexpf(1, shift);
    state.unscale = {ldexpf(1, -shift), 0, 1};
  }

  /// The statistics of a row in which one column has all of the probability.
  KLOSS_INLINE Statistics<float> worst_case() const {
    const float classes = spec.uniform_share > 0 ? (1 - spec.label_share) / spec.uniform_share : 0;
    return {.student_sum = 1, .weight_sum = classes, .soft_sum = 1, .teacher_sum = 1};
  }
};

}  // namespace kloss::detail
