#include "api/standalone.hpp"

#include <unistd.h>

#include <cstdlib>
#include <mutex>

#include "lanes/host_threads.hpp"

namespace kloss::detail {
namespace {

/// Kokkos would abort if there were none.
int current_device() {
  int device = 0;
#ifdef KOKKOS_ENABLE_CUDA
  if (const cudaError_t status = cudaGetDevice(&device); status != cudaSuccess) {
    throw std::runtime_error(
        std::string("kloss: this build's Kokkos has CUDA, so it needs a GPU even for host data: ") +
        cudaGetErrorString(status));
  }
#endif
  return device;
}

/// The one that first made a context.
pid_t owner_process = 0;

/// Not once Kokkos has stopped, nor in a forked child, which has neither the threads nor the device
/// that Kokkos would wait for. Either would end the program.
bool can_clean_up() { return getpid() == owner_process && Kokkos::is_initialized(); }

void start_kokkos() {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (owner_process == 0) owner_process = getpid();
  if (Kokkos::is_initialized()) return;
  initialize_quietly(current_device());
  std::atexit([] {
    if (can_clean_up()) Kokkos::finalize();
  });
}

Context on_stream([[maybe_unused]] void* stream, [[maybe_unused]] const ContextOptions& options) {
#ifdef KOKKOS_ENABLE_CUDA
  // Kokkos asks the driver for the stream's device, which needs this thread to have one.
  check_cuda(cudaSetDevice(current_device()), "cudaSetDevice");
  return Context(Kokkos::Cuda(static_cast<cudaStream_t>(stream)), options);
#else
  throw std::invalid_argument(
      "kloss: this build has no CUDA, because the Kokkos that it was built with has none. Install "
      "a Kokkos with CUDA, and build kloss again with CMAKE_PREFIX_PATH set to its prefix: see "
      "docs/installation.md");
#endif
}

}  // namespace

std::shared_ptr<Context> make_standalone_context(Memory memory, void* stream,
                                                 const ContextOptions& options) {
  start_kokkos();
  auto* context = new Context(memory == Memory::host ? Context(HostSpace(), options)
                                                     : on_stream(stream, options));
  return {context, [](Context* unused) {
            if (can_clean_up()) delete unused;
          }};
}

HostThreads::HostThreads(int count) {
  wanted_host_threads = count;
#ifdef KOKKOS_ENABLE_OPENMP
  former_ = omp_get_max_threads();
  omp_set_num_threads(count);
#endif
}

HostThreads::~HostThreads() {
  wanted_host_threads = 0;
#ifdef KOKKOS_ENABLE_OPENMP
  omp_set_num_threads(former_);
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
