#pragma once

#include <any>
#include <cstddef>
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
  portable,   ///< one kernel for the statistics and one for the gradient, on any back end
};

struct ContextOptions {
  Schedule schedule = Schedule::automatic;
  /// With a shard, making the context and each call on it are collective: all ranks make the same
  /// calls, with the same labels, options and outputs, each on its own columns.
  std::optional<Shard> shard{};
};

/// Queues calls on one execution space instance, and owns their workspace. Once it has met a shape,
/// a call of that shape allocates nothing and does not wait for the device.
///
/// One thread uses a context at a time. Destroy it before Kokkos::finalize, and after the last
/// replay of any CUDA graph that captured it.
class Context {
 public:
  /// `space` is an instance of Kokkos's default execution space or of its default host one.
  template <class ExecutionSpace, class = typename ExecutionSpace::execution_space>
  explicit Context(const ExecutionSpace& space, const ContextOptions& options = {})
      : Context(std::any(space), ExecutionSpace::name(), options) {}
  Context(Context&& other) noexcept;
  Context& operator=(Context&& other) noexcept;
  ~Context();

  /// Waits for the queued calls. Throws std::invalid_argument, naming the first row and label, if
  /// one of them met a label outside the vocabulary since the last check.
  void check();

  /// The execution space and the schedule, such as "OpenMP, 8 threads, AVX-512".
  std::string description() const;

  /// The bytes of workspace that the context holds.
  std::size_t allocated_bytes() const;

 private:
  friend class detail::Engine;
  Context(const std::any& space, const char* name, const ContextOptions& options);

  std::unique_ptr<detail::Engine> engine_;
};

}  // namespace kloss
