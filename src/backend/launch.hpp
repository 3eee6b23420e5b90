// How a job becomes a Kokkos::parallel_for.
#pragma once

#include <bitset>
#include <mutex>
#include <shared_mutex>
#include <string>

#include "backend/backend.hpp"
#include "backend/host_threads.hpp"
#include "backend/team.hpp"

#ifdef KOKKOS_ENABLE_CUDA
#include "backend/cuda/chain.hpp"
#endif

namespace kloss::detail {

/// Calls `use` with the backend's Kokkos instance.
template <class Use>
auto with_space(const Backend& backend, Use use) {
#ifdef KLOSS_HAS_DEVICE
  if (backend.memory() == Memory::device)
    return use(std::any_cast<const DefaultSpace&>(backend.space()));
#endif
  return use(std::any_cast<const HostSpace&>(backend.space()));
}

template <class Policy, class Kernel>
void parallel_for(const char* label, const Policy& policy, const Kernel& kernel) {
  // Without this hint, a large kernel goes through constant memory, and the host waits for it.
  const auto hinted = Kokkos::Experimental::require(
      policy, Kokkos::Experimental::WorkItemProperty::HintLightWeight);
  if constexpr (is_cuda<typename Policy::execution_space>) {
    // A kernel's first launch on each GPU fills a map that Kokkos does not lock.
    static std::shared_mutex mutex;
    static std::bitset<256> launched;
    const int device = policy.space().cuda_device();
    if (const std::shared_lock lock(mutex); launched.test(device))
      return checked_launch(policy.space(), label, hinted, kernel);
    const std::lock_guard lock(mutex);
    checked_launch(policy.space(), label, hinted, kernel);
    launched.set(device);
  } else {
    Kokkos::parallel_for(label, hinted, kernel);
  }
}

/// Runs `kernel(member)` in Kokkos teams. `kTeams` teams must fit on a multiprocessor together.
template <int kTeams, class Space, class Kernel>
void launch_teams(const char* label, const Space& space, TeamGrid grid, const Kernel& kernel) {
  if (grid.count == 0) return;
  Kokkos::TeamPolicy<Space, Kokkos::LaunchBounds<most_team_size, kTeams>> policy(
      space, static_cast<int>(grid.count), grid.size);
  if (grid.scratch_bytes > 0)
    policy.set_scratch_size(0, Kokkos::PerTeam(grid.scratch_bytes + scratch_alignment));
  parallel_for(label, policy, kernel);
}

/// Runs `kernel(index)` for each index below `count`.
template <class Schedule = Kokkos::Static, class Space, class Kernel>
void launch_range(const char* label, const Space& space, std::int64_t count, const Kernel& kernel) {
  if (count == 0) return;
  // The bound shortens Kokkos's search for a block size, which it makes at each launch.
  Kokkos::RangePolicy<Space, Kokkos::Schedule<Schedule>, Kokkos::IndexType<std::int64_t>,
                      Kokkos::LaunchBounds<most_team_size>>
      policy(space, 0, count);
  if (std::is_same_v<Schedule, Kokkos::Dynamic>) policy.set_chunk_size(1);
  parallel_for(label, policy, kernel);
}

/// The same on the host, with the backend's number of threads.
template <class Schedule = Kokkos::Static, class Kernel>
void launch_on_host(const char* label, const Backend& backend, std::int64_t count,
                    const Kernel& kernel) {
  const auto* const space = std::any_cast<HostSpace>(&backend.space());
  const int threads = backend.threads();
  if (count == 0) return;
  if (kokkos_has_threads(space, threads))
    return launch_range<Schedule>(label, *space, count, kernel);
  plain_loop(threads, count, std::is_same_v<Schedule, Kokkos::Dynamic> ? 1 : 1 + count / threads,
             kernel);
}

/// Runs a team job as one host iteration for each team.
template <class Job>
struct SoloTeams {
  Job job;
  int count;

  KLOSS_INLINE void operator()(std::int64_t number) const {
    alignas(double) char scratch[SoloMember::most_scratch_bytes];
    job(Team(SoloMember{static_cast<int>(number), count, scratch}));
  }
};

/// Runs a team job in Kokkos teams.
template <class Job>
struct KokkosTeams {
  Job job;

  template <class Member>
  KLOSS_INLINE void operator()(const Member& member) const {
    job(Team(member));
  }
};

template <class Job>
constexpr int teams_per_multiprocessor_of() {
  if constexpr (requires { Job::teams_per_multiprocessor; }) return Job::teams_per_multiprocessor;
  return 1;
}

template <class Space, class Job>
void launch_on_device(const Space& space, const Job& job, [[maybe_unused]] bool overlaps) {
  constexpr int teams_together = teams_per_multiprocessor_of<Job>();
#ifdef KOKKOS_ENABLE_CUDA
  if constexpr (can_launch_directly && requires { Job::chainable; }) {
    if (overlaps) return launch_directly<teams_together>(space, job, true);
  }
#endif
  if constexpr (requires { job.teams(); }) {
    launch_teams<teams_together>(Job::label, space, job.teams(), KokkosTeams<Job>{job});
  } else {
    launch_range(Job::label, space, job.count(), job);
  }
}

template <class Job>
void launch(const Backend& backend, const Job& job) {
  if constexpr (requires { Job::host_only; }) {
    launch_on_host<Kokkos::Dynamic>(Job::label, backend, job.count(), job);
  } else {
#ifdef KLOSS_HAS_DEVICE
    if (backend.memory() == Memory::device) {
      return launch_on_device(std::any_cast<const DefaultSpace&>(backend.space()), job,
                              backend.chains_launches && backend.can_overlap_launches);
    }
#endif
    if constexpr (requires { job.teams(); }) {
      const auto count = static_cast<int>(job.teams().count);
      launch_on_host(Job::label, backend, count, SoloTeams<Job>{job, count});
    } else {
      launch_on_host(Job::label, backend, job.count(), job);
    }
  }
}

}  // namespace kloss::detail
