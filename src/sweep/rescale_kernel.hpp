#pragma once

#include "lanes/team.hpp"
#include "lanes/wide.hpp"
#include "sweep/row_jobs.hpp"

namespace kloss::detail {

/// A fixed number of teams share the pieces of the matrix, so that a factor of 1, which only the
/// kernel can see, costs one small launch.
template <class Space>
struct RescaleKernel {
  static constexpr int most_teams = 2048;
  static constexpr int piece = 4096;

  RescaleJob job;

  KLOSS_INLINE std::int64_t pieces_per_row() const { return divide_up(job.columns, piece); }
  KLOSS_INLINE std::int64_t pieces() const { return job.rows * pieces_per_row(); }

  KLOSS_INLINE void operator()(const typename Team<Space>::Member& member) const {
    const auto factor = static_cast<float>(job.factor.at(0));
    if (factor == 1) return;
    const Team<Space> team(member);
    with_storage(job.values.type, [&](auto type) {
      for (std::int64_t index = team.number(); index < pieces(); index += team.count()) {
        const std::int64_t column = index % pieces_per_row() * piece;
        char* first = job.values.at(index / pieces_per_row(), column);
        const auto count = static_cast<int>(Least{}(std::int64_t{piece}, job.columns - column));
        scale(team, reinterpret_cast<decltype(type)*>(first), count, factor);
      }
    });
  }

  template <class T>
  static KLOSS_INLINE void scale(const Team<Space>& team, T* values, int count, float factor) {
    constexpr int width = wide_bytes / sizeof(T);
    const int wide = is_wide_aligned(values) ? count / width * width : 0;
    for (int i = team.rank() * width; i < wide; i += team.size() * width) {
      store_wide(values + i, pack<T>(unpack(load_wide<T, width>(values + i)) * factor));
    }
    for (int i = wide + team.rank(); i < count; i += team.size()) {
      values[i] = narrow<T>(widen(values[i]) * factor);
    }
  }
};

}  // namespace kloss::detail
