// A Kokkos execution space instance behind an interface. The code that orders the kernels then
// needs no Kokkos header, and so is not compiled by nvcc.
#pragma once

#include <any>
#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>

#include "backend/gpu_limits.hpp"
#include "backend/refusal.hpp"
#include "backend/team_grid.hpp"
#include "kloss/communicator.hpp"

namespace kloss::detail {

class Backend : public Queue {
 public:
  /// The Kokkos instance: the default host space if `memory()` is the host, else the default space.
  /// It may also be a BareHost.
  virtual const std::any& space() const = 0;
  virtual std::string description() const = 0;
  /// On the host, the number of threads that a launch uses.
  virtual int threads() const = 0;
  /// On CUDA, the GPU's number. Otherwise 0.
  virtual int device() const = 0;
  virtual GpuLimits limits() const = 0;
  /// Whether calls are being recorded in a CUDA graph instead of being run.
  virtual bool capturing() const = 0;

  virtual std::shared_ptr<void> allocate(const std::string& label, std::size_t bytes) const = 0;
  /// Allocates memory that both kernels and the host can access.
  virtual std::shared_ptr<void> allocate_pinned(const std::string& label,
                                                std::size_t bytes) const = 0;
  virtual void fill(void* target, std::size_t bytes, std::uint8_t value) const = 0;

  /// Creates the second queue, which `fork` needs. This cannot be done during graph capture.
  virtual void start_side_queue() = 0;
  /// Returns a second queue that starts after the work queued so far, and may overlap later work.
  virtual const Queue& fork() const = 0;
  /// Makes later work wait for the second queue.
  virtual void join() const = 0;

  /// These bracket each call: they mark a region for Kokkos Tools, and restore the thread's CUDA
  /// context. A call that `uses_state` is serialised with graphs that captured another such call.
  virtual void begin_call(const std::string& region, bool uses_state) = 0;
  virtual void end_call() noexcept = 0;

  /// While set, each job that is `chainable` overlaps its launch with the kernel before it, if
  /// the GPU `can_overlap_launches` (cuda/chain.hpp). `end_call` clears it.
  bool chains_launches = false;
  bool can_overlap_launches = false;
};

inline std::runtime_error allocation_failure(const std::string& label, std::size_t bytes,
                                             const std::string& cause) {
  return std::runtime_error("kloss: could not allocate " + std::to_string(bytes) + " bytes for " +
                            label + ": " + cause);
}

/// Throws if Kokkos is not running, or if the library has no kernels for `space`.
std::unique_ptr<Backend> make_backend(const std::any& space, const char* name);

/// Queues a kernel. A job is a struct of the kernel's arguments, with a `label` and one of:
///
///   std::int64_t count() const     and  void operator()(std::int64_t index) const
///   TeamGrid teams() const         and  void operator()(const Team& team) const; see team.hpp
///
/// Optional constants: `chainable`; `teams_per_multiprocessor`, which limits the kernel's
/// registers; and `host_only`, whose indices are handed out as threads become free.
///
/// src/launches.cpp and src/linear/sparse/launches.cpp instantiate this.
template <class Job>
void launch(const Backend& backend, const Job& job);

}  // namespace kloss::detail
