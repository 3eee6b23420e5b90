// Kokkos Kernels reaches cuBLAS only for float and double, so on CUDA the library calls it itself.
#include <cublas_v2.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <stdexcept>

#include "linear/gemm.hpp"

namespace kloss::detail {
namespace {

/// cuBLAS asks for at least the first, and recommends the second on Hopper.
constexpr std::size_t least_scratch = 16 << 10;
constexpr std::size_t most_scratch = 32 << 20;
/// The fastest tensor-core kernels need every run of adjacent elements to be a multiple of this.
constexpr std::int64_t fast_multiple = 8;
/// A shorter run is not worth a second launch.
constexpr std::int64_t least_split = 64;

void check(cublasStatus_t status, const char* call) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("kloss: ") + call +
                           " failed: " + cublasGetStatusString(status));
}

cudaDataType cuda_type(float /*value*/) { return CUDA_R_32F; }
cudaDataType cuda_type(bfloat16 /*value*/) { return CUDA_R_16BF; }
cudaDataType cuda_type(float16 /*value*/) { return CUDA_R_16F; }

cudaDataType type_of(const Matrix& matrix) {
  return with_storage(matrix.type, [](auto value) { return cuda_type(value); });
}

cublasOperation_t operation(const Operand& operand) {
  return operand.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

/// An axis as a fast multiple and the rest, which is empty unless `split`.
std::array<Range, 2> main_and_tail(std::int64_t extent, bool split) {
  const std::int64_t tail = split && extent >= least_split ? extent % fast_multiple : 0;
  return {Range{0, extent - tail}, Range{extent - tail, tail}};
}

class CublasGemm final : public Gemm {
 public:
  CublasGemm(int device, const Backend& backend) : Gemm(backend), device_(device) {}

  std::size_t scratch_bytes(std::size_t tile_bytes) const override {
    return std::clamp(tile_bytes / 64, least_scratch, most_scratch);
  }

  void start() override {
    if (handle_) return;
    if (backend_.capturing()) {
      throw std::invalid_argument(
          "kloss: cuBLAS cannot start during graph capture. Make the same call once before "
          "capturing");
    }
    if (const cudaError_t status = cudaSetDevice(device_); status != cudaSuccess) {
      throw std::runtime_error(std::string("kloss: cudaSetDevice failed: ") +
                               cudaGetErrorString(status));
    }
    cublasHandle_t made = nullptr;
    check(cublasCreate(&made), "cublasCreate");
    Handle handle(made, cublasDestroy);
    check(cublasSetStream(made, static_cast<cudaStream_t>(backend_.stream())), "cublasSetStream");
    // Otherwise a product that is split along its inner axis may add its parts in the result's
    // type.
    check(cublasSetMathMode(made, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
          "cublasSetMathMode");
    handle_ = std::move(handle);
  }

 private:
  using Handle = std::unique_ptr<cublasContext, cublasStatus_t (*)(cublasHandle_t)>;

  /// An odd vocabulary becomes one large, fast product and one of fewer than 8 columns.
  void multiply(const Product& product, std::span<char> scratch) const override {
    check(cublasSetWorkspace(handle_.get(), scratch.data(), scratch.size()), "cublasSetWorkspace");
    const bool halves = size_of(product.left.matrix.type) == 2;
    const bool inner_runs = !product.left.transposed || product.right.transposed;
    // Parts along the inner axis meet in the result, which must not round them.
    const bool exact = product.result.type == Type::float32;
    for (const Range& down : main_and_tail(product.rows, halves && product.left.transposed)) {
      for (const Range& across : main_and_tail(product.columns, halves)) {
        for (const Range& along : main_and_tail(product.inner, halves && inner_runs && exact)) {
          if (down.count > 0 && across.count > 0 && along.count > 0) {
            launch(product.part(down, across, along));
          }
        }
      }
    }
  }

  /// cuBLAS is column-major, so it makes the result's transpose from the swapped operands.
  void launch(const Product& product) const {
    static constexpr Unscale on_host{1, 0, 1};
    const Unscale* scalars = product.unscale != nullptr ? product.unscale : &on_host;
    check(
        cublasSetPointerMode(handle_.get(), product.unscale != nullptr ? CUBLAS_POINTER_MODE_DEVICE
                                                                       : CUBLAS_POINTER_MODE_HOST),
        "cublasSetPointerMode");
    const Matrix& left = product.left.matrix;
    const Matrix& right = product.right.matrix;
    const Matrix& result = product.result;
    check(cublasGemmEx_64(handle_.get(), operation(product.right), operation(product.left),
                          product.columns, product.rows, product.inner, &scalars->factor,
                          right.data, type_of(right), right.pitch, left.data, type_of(left),
                          left.pitch, product.accumulate ? &scalars->one : &scalars->zero,
                          result.data, type_of(result), result.pitch,
                          product.allow_tf32 && left.type == Type::float32
                              ? CUBLAS_COMPUTE_32F_FAST_TF32
                              : CUBLAS_COMPUTE_32F,
                          CUBLAS_GEMM_DEFAULT),
          "cublasGemmEx_64");
  }

  int device_;
  Handle handle_{nullptr, nullptr};
};

}  // namespace

std::unique_ptr<Gemm> make_cublas_gemm(int device, const Backend& backend) {
  return std::make_unique<CublasGemm>(device, backend);
}

}  // namespace kloss::detail
