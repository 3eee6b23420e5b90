#include "backend/backend.hpp"

#include <cstring>
#include <stdexcept>

#include "backend/call_guard.hpp"
#include "backend/host_threads.hpp"
#include "backend/side_space.hpp"

#ifdef KOKKOS_ENABLE_CUDA
#include "backend/cuda/partition.hpp"
#endif

namespace kloss::detail {
namespace {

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
  explicit KokkosBackend(const Space& space) : space_(space), any_space_(space), guard_(space) {}

  const std::any& space() const override { return any_space_; }
  Memory memory() const override { return is_host<Space> ? Memory::host : Memory::device; }
  void* stream() const override { return native_stream(space_); }
  bool capturing() const override { return is_capturing(space_); }

  std::string description() const override {
    return std::string(Space::name()) + ", " + hardware(space_);
  }

  int threads() const override { return host_threads(space_); }

  int device() const override {
    if constexpr (is_cuda<Space>) return space_.cuda_device();
    return 0;
  }

  int multiprocessors() const override {
    if constexpr (is_cuda<Space>) return usable_multiprocessors(space_);
    return 0;
  }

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

  Space space_;
  std::any any_space_;
  CallGuard<Space> guard_;
  std::optional<SideSpace<Space>> side_;
  std::unique_ptr<Backend> side_queue_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const std::any& space, const char* name) {
  if (!Kokkos::is_initialized()) refuse("Context", "Kokkos is not initialized");
  if (const auto* host = std::any_cast<HostSpace>(&space))
    return std::make_unique<KokkosBackend<HostSpace>>(*host);
  if (const auto* device = std::any_cast<DefaultSpace>(&space))
    return std::make_unique<KokkosBackend<DefaultSpace>>(*device);
  refuse("Context", "the execution space is ", name, "; it must be ", HostSpace::name(),
         is_host<DefaultSpace> ? "" : std::string(" or ") + DefaultSpace::name());
}

}  // namespace kloss::detail
