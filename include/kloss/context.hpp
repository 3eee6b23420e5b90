#pragma once

#include <any>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "kloss/communicator.hpp"

namespace kloss {

namespace detail {
class Engine;
}

enum class Schedule {
  automatic,  ///< the fastest that the back end and the shape allow
  portable,   ///< one kernel for the statistics and one for the gradient; no epilogue GEMM
};

struct ContextOptions {
  Schedule schedule = Schedule::automatic;
  /// With a shard, creating the context and each call on it are collective: all ranks make the same
  /// calls, with the same labels, options and outputs, each on its own columns.
  std::optional<Shard> shard{};
  /// The most bytes of workspace that a call may use; of several ranks' budgets, the smallest
  /// counts. The default is 1100 MiB on a GPU, less on the host, and more for the largest calls;
  /// docs/cpp.md has the rule.
  std::optional<std::size_t> workspace_budget{};
};

/// Queues calls on one execution space instance, and owns their workspace. After the first call of
/// a shape, another call of that shape allocates nothing and does not wait for the device.
///
/// Threads that share a context take turns, and so do the CUDA graphs that captured it. Destroy it
/// before Kokkos::finalize, and after the last replay of any such graph.
class Context {
 public:
  /// `space` is an instance of Kokkos's default execution space or of its default host one.
  template <class ExecutionSpace, class = typename ExecutionSpace::execution_space>
  explicit Context(const ExecutionSpace& space, const ContextOptions& options = {})
      : Context(std::any(space), ExecutionSpace::name(), options) {}
  Context(Context&& other) noexcept;
  Context& operator=(Context&& other) noexcept;
  ~Context();

  /// Waits for the queued calls. Throws std::invalid_argument, naming the first row and cause, if
  /// one of them met bad data that no later call has reported.
  void check();

  /// The execution space and the schedule, such as "OpenMP, 8 threads, AVX-512".
  std::string description() const;

  /// The most workspace that any call on this context within `calls` would use. Those calls are
  /// checked, and start the BLAS if they need it, but are neither run nor shared with other ranks.
  std::size_t workspace_bytes(const std::function<void()>& calls) const;

  /// Later calls use this memory, of the execution space, and allocate none. It holds nothing from
  /// one call to the next, and may overlap no argument. With null, the context allocates again.
  void use_workspace(void* memory, std::size_t bytes);

  /// The bytes of workspace that the context has allocated.
  std::size_t allocated_bytes() const;

 private:
  friend class detail::Engine;
  Context(const std::any& space, const char* name, const ContextOptions& options);

  std::unique_ptr<detail::Engine> engine_;
};

}  // namespace kloss
