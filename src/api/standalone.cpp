#include "api/standalone.hpp"

#include <unistd.h>

#include <bitset>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "backend/bare_host.hpp"
#include "backend/host_threads.hpp"
#include "backend/kokkos_statics.hpp"

#ifdef KOKKOS_ENABLE_CUDA
#include "backend/cuda/driver.hpp"
#include "backend/cuda/gpu.hpp"
#endif

namespace kloss::detail {
namespace {

#ifdef KOKKOS_ENABLE_CUDA
/// The current GPU. Throws if there is none, or if it cannot run this build.
int usable_device() {
  int device = 0;
  if (const cudaError_t status = cudaGetDevice(&device); status != cudaSuccess) {
    cudaGetLastError();
    throw std::runtime_error(std::string("kloss: this needs a GPU: ") + cudaGetErrorString(status));
  }
  const CUcontext callers = current_context();
  usable_gpu(device);
  restore_context(callers);
  return device;
}

Kokkos::Cuda instance_on(cudaStream_t stream) {
  static std::bitset<256> has_instance;
  const int device = usable_device();
  // Kokkos asks the driver for the stream's device, and the driver needs a current context for
  // that.
  check_cuda(cudaSetDevice(device), "cudaSetDevice");
  if (const std::shared_lock lock(kokkos_statics()); has_instance.test(device))
    return Kokkos::Cuda(stream);
  const std::lock_guard lock(kokkos_statics());
  has_instance.set(device);
  return Kokkos::Cuda(stream);
}

Context on_stream(void* stream, const ContextOptions& options) {
  return Context(instance_on(static_cast<cudaStream_t>(stream)), options);
}
#else
struct ContextStackGuard {};

int usable_device() { return 0; }

Context on_stream(void* /*stream*/, const ContextOptions& /*options*/) {
  throw std::invalid_argument(
      "kloss: this build has no CUDA, because it found no Kokkos with CUDA. With one installed in "
      "PREFIX, run `CMAKE_PREFIX_PATH=PREFIX pip install --force-reinstall --no-deps .` in kloss's "
      "sources, or give CMake that path. Without one, run `spack install kloss+cuda+python "
      "cuda_arch=90`, with your GPU's number. See docs/installation.md");
}
#endif

/// The process that created the first context.
pid_t owner_process = 0;

/// Destroying a context would abort the program after Kokkos has stopped. It would also abort a
/// forked child, which has neither the threads nor the GPU that Kokkos waits for.
bool can_clean_up() { return getpid() == owner_process && Kokkos::is_initialized(); }

void start_kokkos() {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (owner_process == 0) owner_process = getpid();
  if (Kokkos::is_initialized()) return;
  initialize_quietly(usable_device());
  std::atexit([] {
    if (can_clean_up()) Kokkos::finalize();
  });
}

}  // namespace

std::shared_ptr<Context> make_standalone_context(Memory memory, void* stream,
                                                 const ContextOptions& options) {
  // Kokkos cannot start without its GPU, and the guard below would call the driver.
  try {
    if (!Kokkos::is_initialized()) usable_device();
  } catch (const std::runtime_error&) {
    if (memory != Memory::host || options.schedule != Schedule::automatic) throw;
    return std::make_shared<Context>(BareHost{}, options);
  }
  [[maybe_unused]] const ContextStackGuard callers_contexts;
  start_kokkos();
  auto* context = new Context(memory == Memory::host ? Context(HostSpace(), options)
                                                     : on_stream(stream, options));
  return {context, [](Context* unused) {
            if (can_clean_up()) keeping_cuda_contexts([&] { delete unused; });
          }};
}

void keeping_cuda_contexts(const std::function<void()>& work) {
  [[maybe_unused]] const ContextStackGuard callers_contexts;
  work();
}

HostThreads::HostThreads(int count) : outer_(std::exchange(wanted_host_threads, count)) {
#ifdef KOKKOS_ENABLE_OPENMP
  former_ = omp_get_max_threads();
  omp_set_num_threads(count);
#endif
}

HostThreads::~HostThreads() {
  wanted_host_threads = outer_;
#ifdef KOKKOS_ENABLE_OPENMP
  omp_set_num_threads(former_);
#endif
}

std::uint64_t secondary_context([[maybe_unused]] int device) {
  unsigned long long number = 0;
#ifdef KOKKOS_ENABLE_CUDA
  if (CUcontext current = current_context(); is_secondary_context(current, device)) {
    KLOSS_ASK_DRIVER(cuCtxGetId, current, &number);
    ++number;
  }
#endif
  return number;
}

void* make_stream() {
#ifdef KOKKOS_ENABLE_CUDA
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking),
             "cudaStreamCreateWithFlags");
  return stream;
#else
  return nullptr;
#endif
}

std::uint64_t capture_of([[maybe_unused]] void* stream) {
#ifdef KOKKOS_ENABLE_CUDA
  return capture_number(static_cast<cudaStream_t>(stream));
#else
  return 0;
#endif
}

}  // namespace kloss::detail
