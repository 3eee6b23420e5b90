#include "backend/backend.hpp"

#include <cstring>
#include <stdexcept>

#include "backend/bare_host.hpp"
#include "backend/call_guard.hpp"
#include "backend/host_threads.hpp"
#include "backend/kokkos_statics.hpp"
#include "backend/side_space.hpp"

#ifdef KOKKOS_ENABLE_CUDA
#include "backend/cuda/gpu.hpp"
#include "backend/cuda/partition.hpp"
#endif

namespace kloss::detail {
namespace {

template <class MemorySpace, class... Instance>
std::shared_ptr<void> allocate_in(const std::string& label, std::size_t bytes,
                                  const Instance&... space) {
  try {
    using View = Kokkos::View<char*, MemorySpace>;
    const std::shared_lock lock(kokkos_statics());
    auto* const owner =
        new View(Kokkos::view_alloc(space..., Kokkos::WithoutInitializing, label), bytes);
    return {owner->data(), [owner](void* /*memory*/) {
              const std::shared_lock freeing(kokkos_statics());
              delete owner;
            }};
  } catch (const std::exception& error) {
    throw allocation_failure(label, bytes, error.what());
  }
}

template <class Space>
class KokkosBackend final : public Backend {
 public:
  explicit KokkosBackend(const Space& space) : any_space_(space), guard_(space) {
#ifdef KOKKOS_ENABLE_CUDA
    if constexpr (is_cuda<Space>) {
      const CUcontext callers = current_context();
      const int usable = usable_multiprocessors(space);
      const Gpu gpu = usable_gpu(space.cuda_device());
      restore_context(callers);
      hardware_ = gpu.description;
      can_overlap_launches = gpu.overlaps_launches;
      limits_ = gpu.limits;
      limits_.multiprocessors = usable;
      return;
    }
#endif
    hardware_ = count_of_threads(space.concurrency());
  }

  /// An instance frees its own memory as its last copy goes.
  ~KokkosBackend() override {
    side_queue_.reset();
    const std::shared_lock lock(kokkos_statics());
    side_.reset();
    any_space_.reset();
  }

  const std::any& space() const override { return any_space_; }
  Memory memory() const override { return is_host<Space> ? Memory::host : Memory::device; }
  void* stream() const override { return native_stream(space_); }
  bool capturing() const override { return is_capturing(space_); }

  std::string description() const override { return std::string(Space::name()) + ", " + hardware_; }

  int threads() const override { return host_threads(space_); }

  int device() const override {
    if constexpr (is_cuda<Space>) return space_.cuda_device();
    return 0;
  }

  GpuLimits limits() const override { return limits_; }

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
    const std::shared_lock lock(kokkos_statics());
    side_queue_ = std::make_unique<KokkosBackend>(side_.emplace(space_).space());
  }

  const Queue& fork() const override {
    side_->fork();
    return *side_queue_;
  }

  void join() const override { side_->join(); }

  void begin_call(const std::string& region, bool uses_state) override {
    guard_.begin(uses_state);
    Kokkos::Profiling::pushRegion(region);
  }

  void end_call() noexcept override {
    chains_launches = false;
    Kokkos::Profiling::popRegion();
    guard_.end();
  }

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

 private:
  void expect_no_capture() const {
    if (!capturing()) return;
    throw Refusal(
        "kloss: this call waits for the device, so it cannot be captured in a graph. Those that "
        "wait use MPI, `shard.check_calls`, `targets.skip_dropped_rows` or `Context::check`");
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

  std::any any_space_;
  const Space& space_ = std::any_cast<const Space&>(any_space_);
  std::string hardware_;
  GpuLimits limits_;
  CallGuard<Space> guard_;
  std::optional<SideSpace<Space>> side_;
  std::unique_ptr<Backend> side_queue_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const std::any& space, const char* name) {
  if (space.type() == typeid(BareHost)) return make_bare_host_backend();
  if (!Kokkos::is_initialized()) refuse("Context", "Kokkos is not initialized");
  if (const auto* host = std::any_cast<HostSpace>(&space))
    return std::make_unique<KokkosBackend<HostSpace>>(*host);
  if (const auto* device = std::any_cast<DefaultSpace>(&space))
    return std::make_unique<KokkosBackend<DefaultSpace>>(*device);
  refuse("Context", "the execution space is ", name, "; it must be ", HostSpace::name(),
         is_host<DefaultSpace> ? "" : std::string(" or ") + DefaultSpace::name());
}

}  // namespace kloss::detail
