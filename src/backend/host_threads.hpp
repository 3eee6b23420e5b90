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

inline std::string count_of_threads(int count) {
  return std::to_string(count) + (count == 1 ? " thread" : " threads");
}

/// Whether Kokkos can run a loop on that many threads. `space` is null if it is not running.
inline bool kokkos_has_threads(const HostSpace* space, [[maybe_unused]] int threads) {
#ifdef KOKKOS_ENABLE_OPENMP
  return space != nullptr && threads == space->concurrency();
#else
  return space != nullptr;
#endif
}

/// Runs `kernel(index)` for each index below `count`, `chunk` at a time.
template <class Kernel>
void plain_loop([[maybe_unused]] int threads, std::int64_t count,
                [[maybe_unused]] std::int64_t chunk, const Kernel& kernel) {
#ifdef KOKKOS_ENABLE_OPENMP
#pragma omp parallel for num_threads(threads) schedule(dynamic, chunk)
#endif
  for (std::int64_t index = 0; index < count; ++index) kernel(index);
}

}  // namespace kloss::detail
