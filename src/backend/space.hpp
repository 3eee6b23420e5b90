// What differs between Kokkos's execution spaces, and between its versions.
#pragma once

#include <Kokkos_Core.hpp>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <type_traits>

#ifdef KOKKOS_ENABLE_CUDA
#include "backend/cuda/status.hpp"
#endif

namespace kloss::detail {

using HostSpace = Kokkos::DefaultHostExecutionSpace;
using DefaultSpace = Kokkos::DefaultExecutionSpace;

#if defined(KOKKOS_ENABLE_CUDA) || defined(KOKKOS_ENABLE_HIP) || defined(KOKKOS_ENABLE_SYCL)
#define KLOSS_HAS_DEVICE 1
#endif

template <class Space>
inline constexpr bool is_host = Kokkos::SpaceAccessibility<Space, Kokkos::HostSpace>::accessible;

template <class Space>
inline constexpr bool is_cuda = false;

/// Whether a kernel has finished when its launch returns.
template <class Space>
inline constexpr bool is_synchronous = false;
#ifdef KOKKOS_ENABLE_OPENMP
template <>
inline constexpr bool is_synchronous<Kokkos::OpenMP> = true;
#endif
#ifdef KOKKOS_ENABLE_SERIAL
template <>
inline constexpr bool is_synchronous<Kokkos::Serial> = true;
#endif

template <class T, class Space>
using Span = Kokkos::View<T*, typename Space::memory_space, Kokkos::MemoryUnmanaged>;

/// The memory space that both the execution space's kernels and the host can access.
#ifdef KLOSS_HAS_DEVICE
template <class Space>
using PinnedSpace =
    std::conditional_t<is_host<Space>, Kokkos::HostSpace, Kokkos::SharedHostPinnedSpace>;
#else
template <class Space>
using PinnedSpace = Kokkos::HostSpace;
#endif

inline void initialize_quietly(int device) {
#if KOKKOS_VERSION >= 30700
  if (Kokkos::is_finalized()) throw std::invalid_argument("kloss: Kokkos has been finalized");
  Kokkos::initialize(
      Kokkos::InitializationSettings().set_device_id(device).set_disable_warnings(true));
#else
  Kokkos::InitArguments settings;
  settings.device_id = device;
  settings.disable_warnings = true;
  Kokkos::initialize(settings);
#endif
}

template <class Space>
void fence(const Space& space, [[maybe_unused]] const std::string& reason) {
#if KOKKOS_VERSION >= 30500
  space.fence(reason);
#else
  space.fence();
#endif
}

template <class Space>
void* native_stream(const Space& /*space*/) {
  return nullptr;
}

template <class Space>
bool is_capturing(const Space& /*space*/) {
  return false;
}

template <class Space>
void fill_bytes(const Space& space, void* target, std::size_t bytes, std::uint8_t value) {
  if constexpr (is_synchronous<Space>) {
    std::memset(target, value, bytes);
  } else {
    Kokkos::deep_copy(space, Span<std::uint8_t, Space>(static_cast<std::uint8_t*>(target), bytes),
                      value);
  }
}

#ifdef KOKKOS_ENABLE_CUDA
template <>
inline constexpr bool is_cuda<Kokkos::Cuda> = true;

/// Kokkos checks no launch in a release build. This throws if the kernel could not be queued.
template <class Policy, class Kernel>
void checked_launch(const Kokkos::Cuda& /*space*/, const char* label, const Policy& policy,
                    const Kernel& kernel) {
  // An error that the caller has yet to collect is not this launch's, and stays for the caller.
  const cudaError_t earlier = cudaPeekAtLastError();
  Kokkos::parallel_for(label, policy, kernel);
  if (cudaPeekAtLastError() != earlier) throw_failed_launch(cudaGetLastError(), label);
}

inline void* native_stream(const Kokkos::Cuda& space) { return space.cuda_stream(); }

/// A number that identifies the stream's graph capture, or 0 if it is not being captured.
inline std::uint64_t capture_number(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long number = 0;
  check_cuda(cudaStreamGetCaptureInfo(stream, &status, &number), "cudaStreamGetCaptureInfo");
  return status == cudaStreamCaptureStatusNone ? 0 : number + 1;
}

inline bool is_capturing(const Kokkos::Cuda& space) {
  return capture_number(space.cuda_stream()) != 0;
}

inline void fill_bytes(const Kokkos::Cuda& space, void* target, std::size_t bytes,
                       std::uint8_t value) {
  check_cuda(cudaMemsetAsync(target, value, bytes, space.cuda_stream()), "cudaMemsetAsync");
}
#endif

}  // namespace kloss::detail
