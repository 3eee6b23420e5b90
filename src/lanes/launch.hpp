// Kernel launches. Kokkos checks none in a release build, so these do.
#pragma once

#include <string>

#include "lanes/host_threads.hpp"
#include "lanes/scalar.hpp"

namespace kloss::detail {

/// A device's teams have from `least_team_size` to `most_team_size` threads.
inline constexpr int least_team_size = 32;
inline constexpr int most_team_size = 128;

/// Throws std::runtime_error if the kernel could not be queued. It does not wait for the device.
template <class Policy, class Kernel>
void launch(const std::string& label, const Policy& policy, const Kernel& kernel) {
  const LaunchCheck check(policy.space());
  // Without the hint, a large kernel goes through constant memory, and the host waits for it.
  Kokkos::parallel_for(label,
                       Kokkos::Experimental::require(
                           policy, Kokkos::Experimental::WorkItemProperty::HintLightWeight),
                       kernel);
  check.expect_queued(label);
}

/// `kTeamsPerUnit` teams should fit on a multiprocessor, which limits their registers.
template <int kTeamsPerUnit = 1, class Space, class Kernel>
void launch_teams(const std::string& label, const Space& space, std::int64_t teams, int team_size,
                  const Kernel& kernel, int scratch_bytes = 0) {
  if (teams == 0) return;
  Kokkos::TeamPolicy<Space, Kokkos::LaunchBounds<most_team_size, kTeamsPerUnit>> policy(
      space, static_cast<int>(teams), team_size);
  if (scratch_bytes > 0) policy.set_scratch_size(0, Kokkos::PerTeam(scratch_bytes + 16));
  launch(label, policy, kernel);
}

/// Runs `kernel(index)` for each index below `count`.
template <class Space, class Kernel>
void launch_range(const std::string& label, const Space& space, std::int64_t count,
                  const Kernel& kernel) {
  if (count == 0) return;
  if constexpr (std::is_same_v<Space, HostSpace>) {
    if (run_on_wanted_threads(space, count, 1 + count / host_threads(space), kernel)) return;
  }
  launch(label, Kokkos::RangePolicy<Space, Kokkos::IndexType<std::int64_t>>(space, 0, count),
         kernel);
}

}  // namespace kloss::detail
