// The host's threads in a process that has its own idea of how many to use.
//
// Kokkos fixes their number when it starts. Where the caller wants another, the same kernels run in
// a plain OpenMP loop. One thread needs no pool, which is what a forked child lacks.
#pragma once

#include "lanes/space.hpp"

namespace kloss::detail {

/// For the calling thread's launches. 0 leaves it to Kokkos.
inline thread_local int wanted_host_threads = 0;

inline int host_threads(const HostSpace& space) {
  return wanted_host_threads > 0 ? wanted_host_threads : space.concurrency();
}

/// Runs `kernel(index)` for each index below `count`, `chunk` at a time, and returns true, unless
/// Kokkos has the wanted number of threads.
template <class Kernel>
bool run_on_wanted_threads([[maybe_unused]] const HostSpace& space,
                           [[maybe_unused]] std::int64_t count, [[maybe_unused]] std::int64_t chunk,
                           [[maybe_unused]] const Kernel& kernel) {
#ifdef KOKKOS_ENABLE_OPENMP
  const int threads = host_threads(space);
  if (threads != space.concurrency()) {
#pragma omp parallel for num_threads(threads) schedule(dynamic, chunk)
    for (std::int64_t index = 0; index < count; ++index) kernel(index);
    return true;
  }
#endif
  return false;
}

}  // namespace kloss::detail
