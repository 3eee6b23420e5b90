#include "backend/bare_host.hpp"

#include <cstring>
#include <new>

#include "backend/host_threads.hpp"

namespace kloss::detail {
namespace {

class BareHostBackend final : public Backend {
 public:
  const std::any& space() const override { return space_; }
  Memory memory() const override { return Memory::host; }
  void* stream() const override { return nullptr; }
  bool capturing() const override { return false; }
  std::string description() const override {
    return BareHost::name() + (", " + count_of_threads(threads()));
  }
  int device() const override { return 0; }
  GpuLimits limits() const override { return {}; }

  int threads() const override {
#ifdef KOKKOS_ENABLE_OPENMP
    return wanted_host_threads > 0 ? wanted_host_threads : omp_get_max_threads();
#else
    return 1;
#endif
  }

  std::shared_ptr<void> allocate(const std::string& label, std::size_t bytes) const override {
    static constexpr std::align_val_t cache_line{64};
    void* const memory = operator new(bytes, cache_line, std::nothrow);
    if (memory == nullptr) throw allocation_failure(label, bytes, "there is no memory");
    return {memory, [](void* unused) { operator delete(unused, cache_line); }};
  }

  std::shared_ptr<void> allocate_pinned(const std::string& label,
                                        std::size_t bytes) const override {
    return allocate(label, bytes);
  }

  void fill(void* target, std::size_t bytes, std::uint8_t value) const override {
    if (bytes > 0) std::memset(target, value, bytes);
  }

  void copy_to_host(void* target, const void* source, std::size_t bytes) const override {
    if (bytes > 0) std::memcpy(target, source, bytes);
  }

  void copy_from_host(void* target, const void* source, std::size_t bytes) const override {
    copy_to_host(target, source, bytes);
  }

  // All work is done when its launch returns.
  void start_side_queue() override {}
  const Queue& fork() const override { return *this; }
  void join() const override {}
  void wait() const override {}
  void begin_call(const std::string& /*region*/, bool /*uses_state*/) override {}
  void end_call() noexcept override {}

 private:
  std::any space_{BareHost{}};
};

}  // namespace

std::unique_ptr<Backend> make_bare_host_backend() { return std::make_unique<BareHostBackend>(); }

}  // namespace kloss::detail
