// Kernel launches. Kokkos checks none in a release build, so these do.
#pragma once

#include <string>

#include "lanes/host_threads.hpp"
#include "lanes/scalar.hpp"
#include "lanes/storage.hpp"
#include "lanes/team_shape.hpp"

#ifdef KOKKOS_ENABLE_CUDA
#include "lanes/cuda_chain.hpp"
#endif

namespace kloss::detail {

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
  const int with_alignment = scratch_bytes > 0 ? scratch_bytes + 16 : 0;
#ifdef KOKKOS_ENABLE_CUDA
  if constexpr (is_cuda<Space> && chains_launches) {
    launch_chained(label, space, teams, team_size, team_operation_bytes + with_alignment,
                   chained_teams<kTeamsPerUnit, Kernel>, kernel, with_alignment);
  } else
#endif
  {
    Kokkos::TeamPolicy<Space, Kokkos::LaunchBounds<most_team_size, kTeamsPerUnit>> policy(
        space, static_cast<int>(teams), team_size);
    if (scratch_bytes > 0) policy.set_scratch_size(0, Kokkos::PerTeam(with_alignment));
    launch(label, policy, kernel);
  }
}

/// Runs `kernel(index)` for each index below `count`.
template <class Space, class Kernel>
void launch_range(const std::string& label, const Space& space, std::int64_t count,
                  const Kernel& kernel) {
  if (count == 0) return;
  if constexpr (std::is_same_v<Space, HostSpace>) {
    if (run_on_wanted_threads(space, count, 1 + count / host_threads(space), kernel)) return;
  }
#ifdef KOKKOS_ENABLE_CUDA
  if constexpr (is_cuda<Space> && chains_launches) {
    launch_chained(label, space, divide_up(count, most_team_size), most_team_size, 0,
                   chained_range<Kernel>, kernel, count);
  } else
#endif
  {
    launch(label, Kokkos::RangePolicy<Space, Kokkos::IndexType<std::int64_t>>(space, 0, count),
           kernel);
  }
}

}  // namespace kloss::detail
