#include "sweep/backend.hpp"

#include <cstring>
#include <stdexcept>

#include "lanes/call_guard.hpp"
#include "lanes/side_space.hpp"
#include "sweep/choose_kernel.hpp"
#include "sweep/copy_kernel.hpp"
#include "sweep/exponential_kernels.hpp"
#include "sweep/host_schedule.hpp"
#include "sweep/listed_kernel.hpp"
#include "sweep/merge_kernels.hpp"
#include "sweep/patch_kernels.hpp"
#include "sweep/row_kernels.hpp"
#include "sweep/scale_kernel.hpp"
#include "sweep/team_schedule.hpp"
#include "sweep/top_kernels.hpp"
#include "sweep/weigh_kernel.hpp"

namespace kloss::detail {
namespace {

template <class Space>
std::unique_ptr<SweepSchedule> make_schedule(const Space& space, Schedule schedule) {
  if constexpr (is_host<Space>) {
    if (schedule == Schedule::automatic) return std::make_unique<HostSchedule>(space);
  }
  return std::make_unique<TeamSchedule<Space>>(space, schedule == Schedule::portable);
}

template <class MemorySpace, class... Instance>
std::shared_ptr<void> allocate_in(const std::string& label, std::size_t bytes,
                                  const Instance&... space) {
  try {
    const auto owner = std::make_shared<Kokkos::View<char*, MemorySpace>>(
        Kokkos::view_alloc(space..., Kokkos::WithoutInitializing, label), bytes);
    return {owner, owner->data()};
  } catch (const std::exception& error) {
    throw std::runtime_error("kloss: could not allocate " + std::to_string(bytes) + " bytes for " +
                             label + ": " + error.what());
  }
}

template <class Space>
class KokkosBackend final : public Backend {
 public:
  KokkosBackend(const Space& space, Schedule schedule)
      : space_(space), guard_(space), schedule_(make_schedule(space, schedule)) {}

  std::string description() const override {
    return std::string(Space::name()) + ", " + hardware(space_) + ", " + schedule_->description();
  }

  Memory memory() const override { return is_host<Space> ? Memory::host : Memory::device; }

  SweepSchedule& schedule() const override { return *schedule_; }

  bool capturing() const override { return is_capturing(space_); }

  std::shared_ptr<void> allocate(const std::string& label, std::size_t bytes) const override {
    return allocate_in<typename Space::memory_space>(label, bytes, space_);
  }

  std::shared_ptr<void> allocate_pinned(const std::string& label,
                                        std::size_t bytes) const override {
    return allocate_in<PinnedSpace<Space>>(label, bytes);
  }

  void fill(void* target, std::size_t bytes, std::uint8_t value) const override {
    if (bytes > 0) fill_bytes(space_, target, bytes, value);
  }

  void start_side_queue() override {
    side_queue_ =
        std::make_unique<KokkosBackend>(side_.emplace(space_).space(), Schedule::portable);
  }

  const Queue& fork() const override {
    side_->fork();
    return *side_queue_;
  }

  void join() const override { side_->join(); }

  void begin_call(bool uses_state) override { guard_.begin(uses_state); }
  void end_call() noexcept override { guard_.end(); }

  void push_region(const std::string& name) const override { Kokkos::Profiling::pushRegion(name); }
  void pop_region() const override { Kokkos::Profiling::popRegion(); }

  void* stream() const override { return native_stream(space_); }

  void wait() const override {
    expect_no_capture();
    if (!is_synchronous<Space>) fence(space_, "kloss::wait");
  }

  void copy_to_host(void* target, const void* source, std::size_t bytes) const override {
    copy<HostSpace, Space>(target, source, bytes);
  }

  void copy_from_host(void* target, const void* source, std::size_t bytes) const override {
    copy<Space, HostSpace>(target, source, bytes);
  }

  void run(const PrepareJob& job, const RowMemory& memory) const override {
    launch_small_teams("kloss::prepare", space_, RowMemory::teams(memory.rows),
                       PrepareKernel{job, memory});
  }

  void run(const FinishJob& job, const RowMemory& memory) const override {
    launch_small_teams("kloss::finish", space_, RowMemory::teams(memory.rows),
                       FinishKernel{job, memory});
  }

  void run(const MixedRowsJob& job) const override {
    launch_range("kloss::mixed_rows", space_, 1, MixedRowsKernel{job});
  }

  void run(const MergeJob& job) const override {
    launch_range("kloss::merge", space_, std::max<std::int64_t>(job.memory.rows, 1),
                 MergeKernel{job});
  }

  void run(const FoldJob& job) const override {
    launch_range("kloss::fold", space_, job.rows * divide_up(job.parts.count, job.group),
                 FoldKernel{job});
  }

  void run(const CollectJob& job) const override {
    launch_range("kloss::collect", space_, std::max<std::int64_t>(job.memory.rows, 1),
                 CollectKernel{job});
  }

  void run(const ScaleJob& job) const override {
    launch_small_teams("kloss::scale", space_, 1, ScaleKernel{job});
  }

  void run(const CopyJob& job) const override {
    launch_small_teams("kloss::copy", space_, CopyKernel{job}.teams(), CopyKernel{job});
  }

  void run(const ReferenceJob& job) const override {
    launch_small_teams("kloss::references", space_, job.block.rows, ReferenceKernel{job});
  }

  void run(const ExponentialsJob& job) const override {
    if (job.rewrites) {
      const Tiling tiling(job.block);
      launch_small_teams("kloss::rewrite", space_, job.block.rows * tiling.slices,
                         RewriteKernel{job, tiling});
    }
    if (!job.rewrites && job.block.chosen.count > 0)
      launch_small_teams("kloss::clear", space_, job.block.rows, ClearKernel{job});
    launch_range("kloss::factors", space_, job.block.rows, FactorKernel{job});
  }

  void run(const ChooseJob& job) const override {
    const ChooseKernel kernel{job};
    launch_small_teams("kloss::choose", space_, job.rows, kernel, team_size_for(job.call.count),
                       kernel.scratch_bytes());
  }

  void run(const PickJob& job) const override {
    launch_range("kloss::pick", space_, job.block.rows * job.block.chosen.count, PickKernel{job});
  }

  void run(const ListedJob& job) const override {
    launch_small_teams<8>("kloss::listed", space_, job.block.rows, ListedKernel{job},
                          team_size_for(job.block.chosen.count));
  }

  void run(const WeighJob& job) const override {
    // It waits for its reads, so more teams are worth fewer registers.
    launch_small_teams<8>("kloss::weigh", space_, job.block.rows, WeighKernel{job},
                          team_size_for(job.call.count));
  }

  void run(const PatchJob& job) const override {
    launch_range("kloss::patch", space_, job.block.rows * job.block.chosen.count, PatchKernel{job});
  }

  void run(const SelectJob& job) const override {
    launch_small_teams("kloss::select", space_, job.block.rows, SelectKernel{job}, most_team_size,
                       top_scratch_bytes(job.count));
  }

  void run(const RankJob& job) const override {
    const int count = job.call.top_count;
    launch_small_teams("kloss::rank", space_, job.block.rows, RankKernel{job}, team_size_for(count),
                       job.ranks > 1 ? top_scratch_bytes(count) : 0);
  }

 private:
  /// What each thread works out for its row costs as much as a few ids do.
  static int team_size_for(int ids) { return ids <= 256 ? least_team_size : most_team_size; }

  void expect_no_capture() const {
    if (!capturing()) return;
    throw std::invalid_argument(
        "kloss: this call waits for the device, so it cannot be captured in a graph. Those that "
        "wait use MPI, shard.check_calls, targets.skip_dropped_rows or Context::check");
  }

  template <class To, class From>
  void copy(void* target, const void* source, std::size_t bytes) const {
    expect_no_capture();
    if constexpr (!is_host<Space>) {
      Kokkos::deep_copy(space_, Span<char, To>(static_cast<char*>(target), bytes),
                        Span<const char, From>(static_cast<const char*>(source), bytes));
    }
    wait();
    if (is_host<Space> && bytes > 0) std::memcpy(target, source, bytes);
  }

  Space space_;
  CallGuard<Space> guard_;
  std::unique_ptr<SweepSchedule> schedule_;
  std::optional<SideSpace<Space>> side_;
  std::unique_ptr<Backend> side_queue_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const std::any& space, const char* name, Schedule schedule) {
  if (!Kokkos::is_initialized()) {
    throw std::invalid_argument("kloss::Context: Kokkos is not initialized");
  }
  if (const auto* host = std::any_cast<HostSpace>(&space)) {
    return std::make_unique<KokkosBackend<HostSpace>>(*host, schedule);
  }
  if (const auto* device = std::any_cast<DefaultSpace>(&space)) {
    return std::make_unique<KokkosBackend<DefaultSpace>>(*device, schedule);
  }
  std::string allowed = HostSpace::name();
  if (!is_host<DefaultSpace>) allowed += std::string(" or ") + DefaultSpace::name();
  throw std::invalid_argument(std::string("kloss::Context: the execution space is ") + name +
                              "; it must be " + allowed);
}

}  // namespace kloss::detail
