#include "backend/cuda/gpu.hpp"

#include <cuda_runtime.h>

#include <iostream>
#include <map>
#include <mutex>
#include <utility>

#include "backend/build_facts.hpp"
#include "backend/cuda/status.hpp"
#include "backend/gpu_code.hpp"

namespace kloss::detail {
namespace {

/// This kernel is compiled for the same GPUs as every other, so a GPU that loads it runs them all.
__global__ void architecture_probe() {}

/// An older driver cannot capture an overlapped launch in a graph.
constexpr int least_overlapping_driver = 12030;

GpuLimits limits_of(const cudaDeviceProp& gpu, int device) {
  int kilohertz = 0;
  check_cuda(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, device),
             "cudaDeviceGetAttribute");
  constexpr int transfers_per_cycle = 2;
  return {gpu.multiProcessorCount, static_cast<int>(gpu.sharedMemPerMultiprocessor),
          static_cast<int>(gpu.reservedSharedMemPerBlock), gpu.l2CacheSize,
          1e3 * kilohertz * transfers_per_cycle * gpu.memoryBusWidth / 8};
}

Gpu examine(int device) {
  cudaDeviceProp gpu{};
  check_cuda(cudaGetDeviceProperties(&gpu, device), "cudaGetDeviceProperties");
  const int architecture = 10 * gpu.major + gpu.minor;
  const std::string built = std::string("kloss: this build is for ") + build_facts.architecture;
  const std::string remedy =
      "build kloss with " + std::to_string(architecture) + " in KLOSS_CUDA_ARCHITECTURES";

  cudaFuncAttributes kernel{};
  const cudaError_t status = cudaFuncGetAttributes(&kernel, architecture_probe);
  const std::optional<GpuCode> code = code_for(architecture, build_facts.architecture);
  if (status != cudaSuccess || !code) {
    cudaGetLastError();  // or the caller's next launch would seem to fail
    throw std::runtime_error(built + ", and cannot start on the " + gpu.name + ": " +
                             cudaGetErrorString(status) + ". To use it, " + remedy);
  }
  static bool has_warned = false;
  if (code->is_compiled_at_run_time && !std::exchange(has_warned, true)) {
    std::cerr << built << ", so the driver compiles its kernels for the " << gpu.name
              << ". That can take minutes, and they may be slower. To avoid it, " << remedy << '\n';
  }
  int driver = 0;
  check_cuda(cudaDriverGetVersion(&driver), "cudaDriverGetVersion");
  return {std::string(gpu.name) + ", " + code->description(),
          kernel.ptxVersion >= 90 && driver >= least_overlapping_driver, limits_of(gpu, device)};
}

}  // namespace

Gpu usable_gpu(int device) {
  static std::mutex mutex;
  static std::map<int, Gpu> examined;
  check_cuda(cudaSetDevice(device), "cudaSetDevice");
  const std::lock_guard lock(mutex);
  if (!examined.contains(device)) examined.emplace(device, examine(device));
  return examined.at(device);
}

}  // namespace kloss::detail
