// The teams of the kernels that do a little for each row. On a device they are Kokkos's. On the
// host each is one iteration of a range: its sums then keep their order with any number of threads,
// and Kokkos 3 can launch it from a thread other than the one that started Kokkos.
#pragma once

#include "lanes/launch.hpp"

namespace kloss::detail {

/// The most scratch that such a team may ask for.
inline constexpr int most_small_scratch = 21 << 10;

/// A team of one, with the members of Kokkos's that these kernels use.
struct SoloTeam {
  int number;
  int count;
  void* scratch;

  KLOSS_INLINE int league_rank() const { return number; }
  KLOSS_INLINE int league_size() const { return count; }
  KLOSS_INLINE int team_rank() const { return 0; }
  KLOSS_INLINE int team_size() const { return 1; }
  KLOSS_INLINE void team_barrier() const {}
  KLOSS_INLINE void team_broadcast(unsigned& /*value*/, int /*from*/) const {}
};

/// Reduces `body(index, value)` over the indices below `count`. Every thread gets the result.
template <class Team, class Body, class Reducer>
KLOSS_INLINE void reduce_in_team(const Team& team, int count, Body body, const Reducer& reducer) {
  if constexpr (std::is_same_v<Team, SoloTeam>) {
    reducer.init(reducer.reference());
    for (int index = 0; index < count; ++index) body(index, reducer.reference());
  } else {
    Kokkos::parallel_reduce(Kokkos::TeamThreadRange(team, count), body, reducer);
  }
}

/// All of the team's scratch, which it takes once.
template <class T, class Team>
KLOSS_INLINE T* scratch_of(const Team& team, [[maybe_unused]] int count) {
  if constexpr (std::is_same_v<Team, SoloTeam>) {
    return static_cast<T*>(team.scratch);
  } else {
    return static_cast<T*>(team.team_shmem().get_shmem_aligned(count * sizeof(T), alignof(T)));
  }
}

template <class Kernel>
struct SoloLeague {
  Kernel kernel;
  int teams;

  KLOSS_INLINE void operator()(std::int64_t number) const {
    alignas(double) char scratch[most_small_scratch];
    kernel(SoloTeam{static_cast<int>(number), teams, scratch});
  }
};

template <int kTeamsPerUnit = 1, class Space, class Kernel>
void launch_small_teams(const std::string& label, const Space& space, std::int64_t teams,
                        const Kernel& kernel, [[maybe_unused]] int team_size = most_team_size,
                        [[maybe_unused]] int scratch_bytes = 0) {
  if constexpr (is_host<Space>) {
    launch_range(label, space, teams, SoloLeague<Kernel>{kernel, static_cast<int>(teams)});
  } else {
    launch_teams<kTeamsPerUnit>(label, space, teams, team_size, kernel, scratch_bytes);
  }
}

}  // namespace kloss::detail
