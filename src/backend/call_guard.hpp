// What an execution space instance needs before and after each call.
#pragma once

#include <memory>

#include "backend/space.hpp"

#ifdef KOKKOS_ENABLE_CUDA
#include "backend/cuda/driver.hpp"
#endif

namespace kloss::detail {

template <class Space>
struct CallGuard {
  explicit CallGuard(const Space& /*space*/) {}
  void begin(bool /*uses_state*/) {}
  void end() noexcept {}
};

#ifdef KOKKOS_ENABLE_CUDA
/// A graph holds the addresses of its context's state and workspace, and may be replayed on any
/// stream. So once a call has been captured, every call waits for an event that the previous call
/// recorded. In a graph, the wait and the record are nodes, which run on each replay.
template <>
class CallGuard<Kokkos::Cuda> {
 public:
  explicit CallGuard(const Kokkos::Cuda& space)
      : stream_(space.cuda_stream()), device_(space.cuda_device()) {}

  void begin(bool uses_state) {
    callers_context_ = current_context();
    expect_own_context();
    capturing_ = uses_state && is_capture_active();
    if (capturing_ && !turn_) {
      cudaEvent_t event = nullptr;
      check_cuda(cudaSetDevice(device_), "cudaSetDevice");
      check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming),
                 "cudaEventCreateWithFlags");
      turn_.reset(event);
    }
    takes_turn_ = uses_state && turn_;
    if (!takes_turn_) return;
    check_cuda(cudaStreamWaitEvent(stream_, turn_.get(), capturing_ ? cudaEventWaitExternal : 0),
               "cudaStreamWaitEvent");
  }

  /// An error here is left for the caller's next CUDA check to find.
  void end() noexcept {
    if (takes_turn_)
      cudaEventRecordWithFlags(turn_.get(), stream_, capturing_ ? cudaEventRecordExternal : 0);
    restore_context(callers_context_);
  }

 private:
  /// False for a capture that has failed, which takes no more work.
  bool is_capture_active() const {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check_cuda(cudaStreamIsCapturing(stream_, &status), "cudaStreamIsCapturing");
    return status == cudaStreamCaptureStatusActive;
  }

  /// A default stream belongs to the current context, and Kokkos makes the primary one current.
  void expect_own_context() const {
    const bool is_default =
        stream_ == nullptr || stream_ == cudaStreamLegacy || stream_ == cudaStreamPerThread;
    if (!is_default || !is_secondary_context(callers_context_, device_)) return;
    throw std::invalid_argument(
        "kloss: a green context, or another that is not the device's primary one, is current, and "
        "Kokkos cannot use its default stream. Make a stream in it, and give kloss that");
  }

  cudaStream_t stream_;
  int device_;
  std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)> turn_{nullptr, cudaEventDestroy};
  // Of the call in progress.
  CUcontext callers_context_ = nullptr;
  bool capturing_ = false;
  bool takes_turn_ = false;
};
#endif

}  // namespace kloss::detail
