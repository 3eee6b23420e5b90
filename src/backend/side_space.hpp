// A second instance of an execution space, for work that may overlap the first's.
#pragma once

#include <optional>

#include "backend/space.hpp"

namespace kloss::detail {

/// Except on CUDA, this is the main instance itself, so nothing overlaps.
template <class Space>
class SideSpace {
 public:
  explicit SideSpace(const Space& main) : main_(main) {}

  const Space& space() const { return main_; }
  /// Makes later work on the side instance wait for the main instance's work so far.
  void fork() const {}
  /// Makes later work on the main instance wait for the side instance's work so far.
  void join() const {}

 private:
  Space main_;
};

#ifdef KOKKOS_ENABLE_CUDA
template <>
class SideSpace<Kokkos::Cuda> {
 public:
  explicit SideSpace(const Kokkos::Cuda& main) : main_(main.cuda_stream()) {
    // With a higher priority, a collective's few teams start before a GEMM takes the whole GPU.
    int lowest = 0;
    int highest = 0;
    cudaStream_t stream = nullptr;
    cudaEvent_t event = nullptr;
    check_cuda(cudaDeviceGetStreamPriorityRange(&lowest, &highest),
               "cudaDeviceGetStreamPriorityRange");
    check_cuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest),
               "cudaStreamCreateWithPriority");
    stream_.reset(stream);
    check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming),
               "cudaEventCreateWithFlags");
    event_.reset(event);
    space_.emplace(stream);
  }

  const Kokkos::Cuda& space() const { return *space_; }
  void fork() const { follow(main_, stream_.get()); }
  void join() const { follow(stream_.get(), main_); }

 private:
  void follow(cudaStream_t first, cudaStream_t second) const {
    check_cuda(cudaEventRecord(event_.get(), first), "cudaEventRecord");
    check_cuda(cudaStreamWaitEvent(second, event_.get()), "cudaStreamWaitEvent");
  }

  cudaStream_t main_;
  std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)> stream_{nullptr, cudaStreamDestroy};
  std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)> event_{nullptr, cudaEventDestroy};
  std::optional<Kokkos::Cuda> space_;
};
#endif

}  // namespace kloss::detail
