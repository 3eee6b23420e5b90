// For callers that know nothing of Kokkos: the C API and Python.
#pragma once

#include <functional>
#include <memory>

#include "kloss/context.hpp"

namespace kloss::detail {

/// Starts Kokkos unless it is running, and then also stops it at exit. A context for `device`
/// memory queues its calls on the CUDA `stream`. The context may outlive Kokkos. If Kokkos has
/// CUDA and there is no GPU for it, a context for the host runs without it.
std::shared_ptr<Context> make_standalone_context(Memory memory, void* stream,
                                                 const ContextOptions& options);

/// Does `work`, and then restores the thread's CUDA contexts, which Kokkos changes.
void keeping_cuda_contexts(const std::function<void()>& work);

/// While this lives, the thread's calls on host memory use `count` threads, and so does a BLAS that
/// is threaded by OpenMP.
class HostThreads {
 public:
  explicit HostThreads(int count);
  HostThreads(const HostThreads&) = delete;
  ~HostThreads();

 private:
  int outer_;       ///< of an enclosing HostThreads
  int former_ = 0;  ///< OpenMP's own setting
};

/// A number for this thread's CUDA context if that is not the device's primary one, such as a green
/// context. Otherwise 0.
std::uint64_t secondary_context(int device);

/// A new stream in this thread's CUDA context. The stream lasts as long as the context.
void* make_stream();

/// The number of the graph capture that a CUDA stream is in, or 0.
std::uint64_t capture_of(void* stream);

}  // namespace kloss::detail
