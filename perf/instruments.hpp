// The clock, the BLAS and the graphs of each execution space.
#pragma once

#include <Kokkos_Core.hpp>
#include <chrono>

#include "machine.hpp"

#ifdef KLOSS_HAS_KOKKOS_KERNELS
#include <KokkosBlas3_gemm.hpp>
#endif
#ifdef KOKKOS_ENABLE_CUDA
#include <cublas_v2.h>
#endif

namespace kloss::perf {

template <class Space>
class Instruments {
 public:
  explicit Instruments(const Space& space) : space_(space) {}

  void mark() {
    space_.fence();
    marks_.push_back(std::chrono::steady_clock::now());
  }

  std::vector<double> laps() {
    std::vector<double> seconds;
    for (std::size_t i = 1; i < marks_.size(); ++i) {
      seconds.push_back(std::chrono::duration<double>(marks_[i] - marks_[i - 1]).count());
    }
    marks_.clear();
    return seconds;
  }

  Step record(const Step& /*step*/) const {
    throw std::invalid_argument("--launch=graph needs CUDA");
  }

#ifdef KLOSS_HAS_KOKKOS_KERNELS
  void multiply(const char* transposes, const Output& left, const Output& right,
                const Output& result, bool /*tf32*/) const {
    const auto view = [](const Output& array) {
      return Kokkos::View<float**, Kokkos::LayoutRight, typename Space::device_type>(
          static_cast<float*>(array.data), array.extent[0], array.extent[1]);
    };
    KokkosBlas::gemm(transposes, transposes + 1, 1.0F, view(left), view(right), 0.0F, view(result));
  }
#else
  void multiply(const auto&... /*arguments*/) const {
    throw std::invalid_argument("a linear case on the host needs Kokkos Kernels");
  }
#endif

 private:
  Space space_;
  std::vector<std::chrono::steady_clock::time_point> marks_;
};

#ifdef KOKKOS_ENABLE_CUDA
template <>
class Instruments<Kokkos::Cuda> {
 public:
  explicit Instruments(const Kokkos::Cuda& space) : stream_(space.cuda_stream()) {
    check(cublasCreate(&blas_));
    check(cublasSetStream(blas_, stream_));
  }
  Instruments(const Instruments&) = delete;
  ~Instruments() {
    for (cudaEvent_t event : events_) cudaEventDestroy(event);
    cublasDestroy(blas_);
  }

  void mark() {
    if (used_ == events_.size()) check(cudaEventCreate(&events_.emplace_back()));
    check(cudaEventRecord(events_[used_++], stream_));
  }

  std::vector<double> laps() {
    check(cudaStreamSynchronize(stream_));
    std::vector<double> seconds;
    for (std::size_t i = 1; i < used_; ++i) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, events_[i - 1], events_[i]));
      seconds.push_back(milliseconds / 1e3);
    }
    used_ = 0;
    return seconds;
  }

  Step record(const Step& step) const {
    cudaGraph_t graph = nullptr;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal));
    try {
      step();
    } catch (...) {
      cudaStreamEndCapture(stream_, &graph);
      cudaGraphDestroy(graph);
      throw;
    }
    check(cudaStreamEndCapture(stream_, &graph));
    cudaGraphExec_t made = nullptr;
    check(cudaGraphInstantiate(&made, graph));
    check(cudaGraphDestroy(graph));
    const std::shared_ptr<CUgraphExec_st> replay(made, cudaGraphExecDestroy);
    return [replay, stream = stream_] { check(cudaGraphLaunch(replay.get(), stream)); };
  }

  void multiply(const char* transposes, const Output& left, const Output& right,
                const Output& result, bool tf32) const {
    const auto operation = [&](int i) { return transposes[i] == 'T' ? CUBLAS_OP_T : CUBLAS_OP_N; };
    const cudaDataType type = left.type == Type::float32    ? CUDA_R_32F
                              : left.type == Type::bfloat16 ? CUDA_R_16BF
                                                            : CUDA_R_16F;
    const float one = 1;
    const float zero = 0;
    check(cublasGemmEx(blas_, operation(1), operation(0), result.extent[1], result.extent[0],
                       left.extent[transposes[0] == 'T' ? 0 : 1], &one, right.data, type,
                       right.stride[0], left.data, type, left.stride[0], &zero, result.data, type,
                       result.stride[0], tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
                       CUBLAS_GEMM_DEFAULT));
  }

 private:
  static void check(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
  }
  static void check(cublasStatus_t status) {
    if (status != CUBLAS_STATUS_SUCCESS) throw std::runtime_error(cublasGetStatusString(status));
  }

  cudaStream_t stream_;
  cublasHandle_t blas_ = nullptr;
  std::vector<cudaEvent_t> events_;
  std::size_t used_ = 0;
};
#endif

}  // namespace kloss::perf
