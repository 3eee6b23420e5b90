#include "api/standalone.hpp"

#include <cstdlib>
#include <mutex>

#include "lanes/space.hpp"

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

void start_kokkos() {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (Kokkos::is_initialized()) return;
  initialize_quietly(current_device());
  std::atexit([] {
    if (Kokkos::is_initialized()) Kokkos::finalize();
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
  // Once Kokkos has stopped, freeing its memory would abort the program.
  return {context, [](Context* unused) {
            if (Kokkos::is_initialized()) delete unused;
          }};
}

}  // namespace kloss::detail
