// Launches that overlap on Hopper and later GPUs. A call is a chain of kernels, several of which
// take less time to run than to start, so each starts while the one before it runs, and then waits
// for its results. CUDA calls this a programmatic dependent launch. Kokkos has no way to ask for
// one, so these make Kokkos's teams themselves.
#pragma once

#include <algorithm>
#include <string>

#include "lanes/space.hpp"
#include "lanes/team_shape.hpp"

namespace kloss::detail {

using CudaMember = Kokkos::TeamPolicy<Kokkos::Cuda>::member_type;

/// Code for an older GPU could not wait, and an older CUDA cannot put such a launch in a graph.
#if defined(__CUDA_ARCH_LIST__) && CUDART_VERSION >= 12030
inline constexpr bool chains_launches =
    std::min({__CUDA_ARCH_LIST__}) >= 900 &&
    std::is_constructible_v<CudaMember, void*, std::size_t, std::size_t, void*, std::size_t, int,
                            int>;
#else
inline constexpr bool chains_launches = false;
#endif

/// Waits until the kernel before has ended, and lets the next one start.
__device__ inline void take_turn() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
}

/// The scratch that Kokkos's own team operations use.
inline constexpr int team_operation_bytes = sizeof(double) * (most_team_size + 2);

/// A kernel may have a `warm_up(team)`, which runs before its turn, and so reads and writes
/// nothing. It may also say that it `runs_beside()` the kernel before it: then it needs nothing of
/// that one but words that show by themselves that they have arrived.
template <int kTeamsPerUnit, class Kernel>
__global__ void __launch_bounds__(most_team_size, kTeamsPerUnit)
    chained_teams(const __grid_constant__ Kernel kernel, int scratch_bytes) {
  extern __shared__ uint4 team_memory[];
  const CudaMember team(team_memory, team_operation_bytes, scratch_bytes, nullptr, 0,
                        static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x));
  if constexpr (requires { kernel.warm_up(team); }) kernel.warm_up(team);
  bool beside = false;
  if constexpr (requires { kernel.runs_beside(); }) beside = kernel.runs_beside();
  beside ? __threadfence() : take_turn();
  kernel(team);
  // What follows this kernel must follow the one before it too.
  if (beside && blockIdx.x == gridDim.x - 1) take_turn();
}

template <class Kernel>
__global__ void __launch_bounds__(most_team_size)
    chained_range(const __grid_constant__ Kernel kernel, std::int64_t count) {
  take_turn();
  const std::int64_t index = std::int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (index < count) kernel(index);
}

/// Kokkos's tools see it as a parallel_for.
template <class... Parameters, class... Arguments>
void launch_chained(const std::string& label, const Kokkos::Cuda& space, std::int64_t teams,
                    int team_size, int shared_bytes, void (*kernel)(Parameters...),
                    const Arguments&... arguments) {
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t shape{dim3(teams),
                                 dim3(1, team_size),
                                 static_cast<std::size_t>(shared_bytes),
                                 space.cuda_stream(),
                                 &early,
                                 1};
  std::uint64_t event = 0;
  Kokkos::Tools::beginParallelFor(label, Kokkos::Tools::Experimental::device_id(space), &event);
  check_cuda(cudaSetDevice(space.cuda_device()), "cudaSetDevice");
  const cudaError_t status = cudaLaunchKernelEx(&shape, kernel, arguments...);
  Kokkos::Tools::endParallelFor(event);
  if (status != cudaSuccess) check_cuda(status, ("the launch of " + label).c_str());
}

}  // namespace kloss::detail
