// Lets a caller, such as PyTorch, choose the number of host threads for each call.
//
// Kokkos fixes its number of threads when it starts. If the caller wants another, the same kernels
// run in a plain OpenMP loop. A forked child has no thread pool, and so must ask for one thread.
#pragma once

#include "backend/space.hpp"

namespace kloss::detail {

/// For launches from this thread. 0 means Kokkos's own number.
inline thread_local int wanted_host_threads = 0;

template <class Space>
int host_threads(const Space& space) {
  return wanted_host_threads > 0 ? wanted_host_threads : space.concurrency();
}

/// If Kokkos has the wanted number of threads, returns false. Otherwise runs `kernel(index)` for
/// each index below `count`, `chunk` at a time, and returns true.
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
