// An execution space instance behind an interface, so that the code which orders the kernels is
// plain C++ and is compiled once.
#pragma once

#include <any>
#include <cstddef>
#include <memory>
#include <string>

#include "kloss/context.hpp"
#include "sweep/chosen_jobs.hpp"
#include "sweep/exponential_jobs.hpp"
#include "sweep/merge_jobs.hpp"
#include "sweep/schedule.hpp"

namespace kloss::detail {

class Backend : public Queue {
 public:
  virtual std::string description() const = 0;
  virtual SweepSchedule& schedule() const = 0;

  /// Whether calls are being recorded in a graph, and not run.
  virtual bool capturing() const = 0;
  virtual std::shared_ptr<void> allocate(const std::string& label, std::size_t bytes) const = 0;
  /// Memory that both kernels and the host can reach.
  virtual std::shared_ptr<void> allocate_pinned(const std::string& label,
                                                std::size_t bytes) const = 0;
  virtual void fill(void* target, std::size_t bytes, std::uint8_t value) const = 0;

  /// Makes the queue that `fork` needs, which cannot be done during graph capture.
  virtual void start_side_queue() = 0;
  /// A queue whose work follows all that is on this one so far, and may overlap what comes later.
  virtual const Queue& fork() const = 0;
  /// Later work follows that queue's.
  virtual void join() const = 0;

  /// Bracket each call, and leave the thread's CUDA context as it was. A call that `uses_state`
  /// takes turns with any graph that has captured another such call.
  virtual void begin_call(bool uses_state) = 0;
  virtual void end_call() noexcept = 0;

  /// Brackets work for Kokkos's profiling tools.
  virtual void push_region(const std::string& name) const = 0;
  virtual void pop_region() const = 0;

  virtual void run(const PrepareJob& job, const RowMemory& memory) const = 0;
  virtual void run(const FinishJob& job, const RowMemory& memory) const = 0;
  virtual void run(const MixedRowsJob& job) const = 0;
  virtual void run(const MergeJob& job) const = 0;
  virtual void run(const FoldJob& job) const = 0;
  virtual void run(const CollectJob& job) const = 0;
  virtual void run(const ScaleJob& job) const = 0;
  virtual void run(const CopyJob& job) const = 0;
  virtual void run(const ReferenceJob& job) const = 0;
  virtual void run(const ExponentialsJob& job) const = 0;
  virtual void run(const ChooseJob& job) const = 0;
  virtual void run(const PickJob& job) const = 0;
  virtual void run(const ListedJob& job) const = 0;
  virtual void run(const WeighJob& job) const = 0;
  virtual void run(const PatchJob& job) const = 0;
  virtual void run(const SelectJob& job) const = 0;
  virtual void run(const RankJob& job) const = 0;
};

/// Throws if Kokkos is not running, or if the library has no kernels for `space`.
std::unique_ptr<Backend> make_backend(const std::any& space, const char* name, Schedule schedule);

}  // namespace kloss::detail
