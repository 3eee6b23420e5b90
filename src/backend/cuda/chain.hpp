// Overlapped launches on Hopper and later GPUs, which CUDA calls programmatic dependent launches.
//
// Each kernel starts while the one before it runs, and then waits for that kernel's results. This
// saves about 15 microseconds a call, which shows only in a single read of stored logits. Kokkos
// cannot ask for such a launch, so this file calls CUDA, and constructs Kokkos's team member.
#pragma once

#include <string>

#include "backend/team.hpp"
#include "backend/team_grid.hpp"
#include "simd/storage.hpp"

namespace kloss::detail {

using CudaMember = Kokkos::TeamPolicy<Kokkos::Cuda>::member_type;

inline constexpr bool can_launch_directly =
    std::is_constructible_v<CudaMember, void*, std::size_t, std::size_t, void*, std::size_t, int,
                            int>;

/// Waits until the previous kernel has ended, and lets the next kernel start. Code for an older GPU
/// has no such instruction, and its launches do not overlap.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// The shared memory that Kokkos's team reductions and broadcasts use.
inline constexpr int team_operation_bytes = sizeof(double) * (most_team_size + 2);

/// A job may have `warm_up(team)`, which runs before the wait, and so may only prefetch. It may
/// also have `overlaps_previous()`, which skips the wait: the job then reads the previous kernel's
/// results only by polling them.
template <int kTeams, class Job>
__global__ void __launch_bounds__(most_team_size, kTeams)
    chained_teams(const __grid_constant__ Job job, int scratch_bytes) {
  extern __shared__ uint4 team_memory[];
  const Team team(CudaMember(team_memory, team_operation_bytes, scratch_bytes, nullptr, 0,
                             static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x)));
  if constexpr (requires { job.warm_up(team); }) job.warm_up(team);
  bool overlaps = false;
  if constexpr (requires { job.overlaps_previous(); }) overlaps = job.overlaps_previous();
  overlaps ? __threadfence() : wait_for_previous_kernel();
  job(team);
  // Whatever waits for this kernel must also wait for the previous one.
  if (overlaps && blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();
}

template <class Job>
__global__ void __launch_bounds__(most_team_size)
    chained_range(const __grid_constant__ Job job, std::int64_t count) {
  wait_for_previous_kernel();
  const std::int64_t index = std::int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (index < count) job(index);
}

/// Kokkos Tools see a parallel_for, which if it `overlaps` follows the event
/// "kloss::chained_launch".
template <int kTeams, class Job>
void launch_directly(const Kokkos::Cuda& space, const Job& job, bool overlaps) {
  const auto start = [&](auto* kernel, TeamGrid grid, auto argument) {
    if (grid.count == 0) return;
    cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t shape{dim3(grid.count),
                                   dim3(1, grid.size),
                                   static_cast<std::size_t>(grid.scratch_bytes),
                                   space.cuda_stream(),
                                   &early,
                                   overlaps ? 1U : 0U};
    std::uint64_t event = 0;
    if (overlaps && Kokkos::Tools::profileLibraryLoaded())
      Kokkos::Tools::markEvent("kloss::chained_launch");
    Kokkos::Tools::beginParallelFor(Job::label, Kokkos::Tools::Experimental::device_id(space),
                                    &event);
    check_cuda(cudaSetDevice(space.cuda_device()), "cudaSetDevice");
    const cudaError_t status = cudaLaunchKernelEx(&shape, kernel, job, argument);
    Kokkos::Tools::endParallelFor(event);
    if (status != cudaSuccess) throw_failed_launch(status, Job::label);
  };
  if constexpr (requires { job.teams(); }) {
    const TeamGrid grid = job.teams();
    const int scratch = grid.scratch_bytes > 0 ? grid.scratch_bytes + scratch_alignment : 0;
    start(chained_teams<kTeams, Job>, {grid.count, grid.size, team_operation_bytes + scratch},
          scratch);
  } else {
    start(chained_range<Job>, {divide_up(job.count(), most_team_size)}, job.count());
  }
}

}  // namespace kloss::detail
