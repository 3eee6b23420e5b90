// A mean does not depend on the scale of the class weights, but float32 products of them would
// leave its range. So extreme weights are multiplied by a power of two, which rounds nothing, and
// the cross-entropy and its factors are divided by it.
#pragma once

#include "lanes/small_teams.hpp"
#include "sweep/row_jobs.hpp"

namespace kloss::detail {

class ClassWeightScale {
 public:
  /// A weight that is not finite stays so at any scale.
  static KLOSS_INLINE void note(float weight, float& largest) {
    if (fabsf(weight) < infinity) largest = Greatest{}(largest, fabsf(weight));
  }

  /// In this team's share of the vocabulary.
  template <class Team>
  static KLOSS_INLINE float largest(const Team& team, const PrepareJob& job) {
    const std::int64_t first = job.vocab_size * team.league_rank() / team.league_size();
    const std::int64_t end = job.vocab_size * (team.league_rank() + 1) / team.league_size();
    float result = 0;
    reduce_in_team(
        team, static_cast<int>(end - first),
        [&](int i, float& so_far) { note(job.class_weights[first + i], so_far); },
        Kokkos::Max<float>(result));
    return Greatest{}(result, 0.0F);
  }

  /// The scale nearest 1 that brings `largest` within bounds.
  static KLOSS_INLINE float of(float largest) {
    int exponent = 0;
    frexpf(largest, &exponent);
    return ldexpf(1, Least{}(Greatest{}(exponent, -most_exponent), +most_exponent) - exponent);
  }

  /// One thread does this, for no usual weights need it.
  static KLOSS_INLINE void apply(float scale, const RowMemory& memory) {
    KLOSS_DO_NOT_UNROLL
    for (std::int64_t row = 0; row < memory.rows; ++row) {
      memory.tasks[row].label.class_weight *= scale;
      memory.tasks[row].own_upstream.cross_entropy /= scale;
    }
  }

 private:
  /// Leaves room below for a shifted logit's unit, and above for sums over rows and columns. A
  /// lower bound would send weights that are merely large through `apply`.
  static constexpr int most_exponent = 48;
};

}  // namespace kloss::detail
