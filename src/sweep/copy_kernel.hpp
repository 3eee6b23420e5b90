#pragma once

#include "lanes/wide.hpp"
#include "sweep/copy_job.hpp"

namespace kloss::detail {

/// A fixed number of teams share the pieces of the matrix, so that scaling in place by a factor of
/// 1, which only the kernel can see, costs one small launch.
struct CopyKernel {
  static constexpr int most_teams = 2048;
  static constexpr int piece = 4096;
  static constexpr int width = 8;

  CopyJob job;

  KLOSS_INLINE std::int64_t pieces_per_row() const { return divide_up(job.columns, piece); }
  KLOSS_INLINE std::int64_t pieces() const { return job.rows * pieces_per_row(); }
  std::int64_t teams() const { return Least{}(pieces(), std::int64_t{most_teams}); }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const bool in_place = job.source.matrix.data == job.target.matrix.data;
    if (in_place && job.factor.vector.stride == 0 && static_cast<float>(job.factor.at(0)) == 1)
      return;
    for (std::int64_t index = team.league_rank(); index < pieces(); index += team.league_size()) {
      const std::int64_t row = index / pieces_per_row();
      const std::int64_t column = index % pieces_per_row() * piece;
      const auto count = static_cast<int>(Least{}(std::int64_t{piece}, job.columns - column));
      const bool zeros = job.tasks != nullptr && !job.tasks[row].has_gradient(*job.denominators);
      const char* source =
          zeros || job.source.matrix.data == nullptr ? nullptr : job.source.at(row, column);
      with_storage(job.source.matrix.type, [&](auto from) {
        with_storage(job.target.matrix.type, [&](auto to) {
          copy(team, reinterpret_cast<const decltype(from)*>(source),
               reinterpret_cast<decltype(to)*>(job.target.at(row, column)), count,
               zeros ? 0 : static_cast<float>(job.factor.at(row)));
        });
      });
    }
  }

  /// 0 stays 0, even under a factor that is infinite or NaN: a dropped row has no gradient.
  template <class Lanes>
  static KLOSS_INLINE Lanes scaled(const Lanes& values, float factor) {
    if (fabsf(factor) < infinity) return values * factor;
    keep_branch();
    return if_equal(values, 0, values, values * factor);
  }

  template <class Team, class From, class To>
  KLOSS_INLINE void copy(const Team& team, const From* source, To* target, int count,
                         float factor) const {
    const int wide = is_wide_aligned(source) && is_wide_aligned(target) ? count & -width : 0;
    for (int i = team.team_rank() * width; i < wide; i += team.team_size() * width) {
      Pack<float, width> values = 1;
      if (source != nullptr) values = unpack(load_wide<From, width>(source + i));
      if (factor != 1) values = scaled(values, factor);
      if (job.accumulate) values = values + unpack(load_wide<To, width>(target + i));
      store_wide(target + i, pack<To>(values));
    }
    for (int i = wide + team.team_rank(); i < count; i += team.team_size()) {
      float value = source == nullptr ? 1 : widen(source[i]);
      if (factor != 1) value = scaled(Single(value), factor).part[0];
      if (job.accumulate) value += widen(target[i]);
      target[i] = narrow<To>(value);
    }
  }
};

}  // namespace kloss::detail
