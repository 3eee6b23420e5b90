// Kokkos Kernels reaches cuBLAS only for float and double, so on CUDA the library calls it itself.
// It uses cuBLASLt, whose handles hold no device memory.
#include <cublasLt.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <bit>
#include <map>
#include <stdexcept>
#include <vector>

#include "backend/cuda/status.hpp"
#include "linear/gemm/gemm.hpp"

namespace kloss::detail {
namespace {

/// The workspace that cuBLAS needs at least, and the one that it recommends on Hopper.
constexpr std::size_t least_scratch = 16 << 10;
constexpr std::size_t most_scratch = 32 << 20;
/// The fastest tensor-core kernels need every run of adjacent elements to be a multiple of this.
constexpr std::int64_t fast_multiple = 8;
/// The largest tile of cuBLAS's kernels.
constexpr std::int64_t token_tile = 256;
constexpr std::size_t most_remembered = 1024;
/// A shorter run is not worth a second launch.
constexpr std::int64_t least_split = 64;

void check(cublasStatus_t status, const char* call) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("kloss: ") + call +
                           " failed: " + cublasLtGetStatusString(status));
}

cudaDataType cuda_type(float /*value*/) { return CUDA_R_32F; }
cudaDataType cuda_type(bfloat16 /*value*/) { return CUDA_R_16BF; }
cudaDataType cuda_type(float16 /*value*/) { return CUDA_R_16F; }

cudaDataType type_of(const Matrix& matrix) {
  return with_storage(matrix.type, [](auto value) { return cuda_type(value); });
}

cublasLtMatrixLayoutOpaque_t layout_of(const Operand& operand, std::int64_t rows,
                                       std::int64_t columns) {
  if (operand.transposed) std::swap(rows, columns);
  cublasLtMatrixLayoutOpaque_t layout{};
  check(cublasLtMatrixLayoutInit(&layout, type_of(operand.matrix), columns, rows,
                                 operand.matrix.pitch),
        "cublasLtMatrixLayoutInit");
  return layout;
}

cublasLtMatmulDescOpaque_t operation_of(const Product& product) {
  const bool tf32 = product.allow_tf32 && product.left.matrix.type == Type::float32;
  cublasLtMatmulDescOpaque_t operation{};
  check(cublasLtMatmulDescInit(&operation, tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
                               CUDA_R_32F),
        "cublasLtMatmulDescInit");
  const auto set = [&](cublasLtMatmulDescAttributes_t name, std::int32_t value) {
    check(cublasLtMatmulDescSetAttribute(&operation, name, &value, sizeof value),
          "cublasLtMatmulDescSetAttribute");
  };
  if (product.right.transposed) set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  if (product.left.transposed) set(CUBLASLT_MATMUL_DESC_TRANSB, CUBLAS_OP_T);
  if (product.unscale != nullptr)
    set(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE);
  return operation;
}

std::uint32_t alignment_of(const Matrix& matrix) {
  return std::uint32_t{1} << std::countr_zero(reinterpret_cast<std::uintptr_t>(matrix.data) | 16);
}

cublasLtMatmulPreferenceOpaque_t preference_of(const Product& product, std::uint64_t scratch) {
  cublasLtMatmulPreferenceOpaque_t preference{};
  check(cublasLtMatmulPreferenceInit(&preference), "cublasLtMatmulPreferenceInit");
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
    check(cublasLtMatmulPreferenceSetAttribute(&preference, name, &value, sizeof value),
          "cublasLtMatmulPreferenceSetAttribute");
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, scratch);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(product.right.matrix));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(product.left.matrix));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(product.result));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(product.result));
  // Otherwise a product that is split along its inner axis may add its parts in the result's type.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  return preference;
}

/// cuBLAS is column-major, so it computes the result's transpose from the swapped operands.
struct Description {
  cublasLtMatmulDescOpaque_t operation;
  cublasLtMatrixLayoutOpaque_t first;
  cublasLtMatrixLayoutOpaque_t second;
  cublasLtMatrixLayoutOpaque_t result;

  explicit Description(const Product& product)
      : operation(operation_of(product)),
        first(layout_of(product.right, product.inner, product.columns)),
        second(layout_of(product.left, product.rows, product.inner)),
        result(layout_of({product.result}, product.rows, product.columns)) {}
};

/// Splits an axis into a multiple of `fast_multiple` and a tail. The tail is empty unless `split`.
std::array<Range, 2> main_and_tail(std::int64_t extent, bool split) {
  const std::int64_t tail = split && extent >= least_split ? extent % fast_multiple : 0;
  return {Range{0, extent - tail}, Range{extent - tail, tail}};
}

class CublasGemm final : public Gemm {
 public:
  using Gemm::Gemm;

  std::size_t scratch_bytes(std::size_t block_bytes) const override {
    // A power of two, since cuBLAS chooses its kernel anew for each size of workspace.
    return std::clamp(std::bit_ceil(block_bytes / 128), least_scratch, most_scratch);
  }

  int least_rows() const override { return fast_multiple; }

  void start() override {
    if (handle_) return;
    if (backend_.capturing()) {
      throw std::invalid_argument(
          "kloss: cuBLAS cannot start during graph capture. Make the same call once before "
          "capturing");
    }
    check_cuda(cudaSetDevice(backend_.device()), "cudaSetDevice");
    cublasLtHandle_t made = nullptr;
    check(cublasLtCreate(&made), "cublasLtCreate");
    handle_ = Handle(made, cublasLtDestroy);
  }

 private:
  using Handle = std::unique_ptr<cublasLtContext, cublasStatus_t (*)(cublasLtHandle_t)>;

  /// An odd vocabulary becomes one large, fast product and one of fewer than 8 columns.
  void multiply(const Product& product, std::span<char> scratch) const override {
    const bool halves = size_of(product.left.matrix.type) == 2;
    const bool inner_runs = !product.left.transposed || product.right.transposed;
    // Parts of the inner axis are added up in the result, so it must be float32.
    const bool exact = product.result.type == Type::float32;
    for (const Range& down : main_and_tail(product.rows, halves && product.left.transposed)) {
      for (const Range& across : main_and_tail(product.columns, halves)) {
        for (const Range& along : main_and_tail(product.inner, halves && inner_runs && exact)) {
          if (down.count > 0 && across.count > 0 && along.count > 0) {
            launch(product.part(down, across, along), scratch);
          }
        }
      }
    }
  }

  cublasLtMatmulAlgo_t best_for(const Product& product, std::size_t scratch) const {
    std::vector<std::int64_t> key{product.rows,
                                  product.columns,
                                  product.inner,
                                  product.allow_tf32,
                                  product.unscale != nullptr,
                                  static_cast<std::int64_t>(scratch)};
    for (const Operand& each : {product.left, product.right, Operand{product.result}}) {
      key.insert(key.end(), {each.transposed, static_cast<int>(each.matrix.type), each.matrix.pitch,
                             alignment_of(each.matrix)});
    }
    if (const auto known = best_.find(key); known != best_.end()) return known->second;
    if (best_.size() == most_remembered) best_.clear();

    Description of(product);
    auto preference = preference_of(product, scratch);
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    check(cublasLtMatmulAlgoGetHeuristic(handle_.get(), &of.operation, &of.first, &of.second,
                                         &of.result, &of.result, &preference, 1, &best, &found),
          "cublasLtMatmulAlgoGetHeuristic");
    return best_[key] = best.algo;
  }

  /// CUDA may wait for the device when it first loads a kernel. So all row counts that fill the
  /// same number of tiles share one kernel.
  cublasLtMatmulAlgo_t choose(const Product& product, Description& of, std::size_t scratch) const {
    Product rounded = product;
    std::int64_t& tokens = product.left.transposed ? rounded.inner : rounded.rows;
    const std::int64_t given = tokens;
    tokens =
        round_up(given, std::min<std::int64_t>(token_tile, std::bit_ceil<std::uint64_t>(given)));
    const cublasLtMatmulAlgo_t shared = best_for(rounded, scratch);
    if (tokens == given) return shared;
    cublasLtMatmulHeuristicResult_t needs{};
    const bool serves =
        cublasLtMatmulAlgoCheck(handle_.get(), &of.operation, &of.first, &of.second, &of.result,
                                &of.result, &shared, &needs) == CUBLAS_STATUS_SUCCESS;
    return serves && needs.workspaceSize <= scratch ? shared : best_for(product, scratch);
  }

  void launch(const Product& product, std::span<char> scratch) const {
    Description of(product);
    const cublasLtMatmulAlgo_t algorithm = choose(product, of, scratch.size());
    static constexpr Unscale on_host{1, 0, 1};
    const Unscale* scalars = product.unscale != nullptr ? product.unscale : &on_host;
    check(cublasLtMatmul(handle_.get(), &of.operation, &scalars->factor, product.right.matrix.data,
                         &of.first, product.left.matrix.data, &of.second,
                         product.accumulate ? &scalars->one : &scalars->zero, product.result.data,
                         &of.result, product.result.data, &of.result, &algorithm, scratch.data(),
                         scratch.size(), static_cast<cudaStream_t>(backend_.stream())),
          "cublasLtMatmul");
  }

  Handle handle_{nullptr, nullptr};
  /// A cache, since asking cuBLAS for a kernel takes as long as launching it.
  mutable std::map<std::vector<std::int64_t>, cublasLtMatmulAlgo_t> best_;
};

}  // namespace

std::unique_ptr<Gemm> make_cublas_gemm(const Backend& backend) {
  return std::make_unique<CublasGemm>(backend);
}

}  // namespace kloss::detail
