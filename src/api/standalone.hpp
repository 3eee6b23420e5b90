// For callers that know nothing of Kokkos: the C API and Python.
#pragma once

#include <memory>

#include "kloss/context.hpp"

namespace kloss::detail {

/// Starts Kokkos unless it is running, and then also stops it at exit. A context for `device`
/// memory queues its calls on the CUDA `stream`. The context may outlive Kokkos.
std::shared_ptr<Context> make_standalone_context(Memory memory, void* stream,
                                                 const ContextOptions& options);

/// While this lives, the thread's calls on host memory use `count` threads, and so does a BLAS that
/// is threaded by OpenMP.
class HostThreads {
 public:
  explicit HostThreads(int count);
  HostThreads(const HostThreads&) = delete;
  ~HostThreads();

 private:
  int former_ = 0;
};

/// The number of the graph capture that a CUDA stream is in, or 0.
std::uint64_t capture_of(void* stream);

}  // namespace kloss::detail
