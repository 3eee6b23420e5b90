// Plain products of matrices, which are all row-major.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "backend/backend.hpp"
#include "linear/layer_block.hpp"
#include "rows/copy.hpp"
#include "rows/row_memory.hpp"

namespace kloss::detail {

struct Operand {
  Matrix matrix;
  bool transposed = false;

  Operand from(std::int64_t row, std::int64_t column) const {
    return {transposed ? matrix.from(column, row) : matrix.from(row, column), transposed};
  }
};

/// result [rows, columns] = left [rows, inner] * right [inner, columns], summed in float32 and
/// rounded once. The operands have one type; the result has that, or float32.
struct Product {
  Operand left;
  Operand right;
  Matrix result;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t inner;
  bool accumulate = false;
  const Unscale* unscale = nullptr;  ///< multiplies the product, if given
  bool allow_tf32 = false;
  /// The tokens are the rows, or the inner axis if `left` is transposed. A counted Gemm covers only
  /// the tiles that hold live tokens, and writes nothing if there are none. Other Gemms cover all.
  LiveRows tokens{};

  /// A part that does not start the inner axis is added to the result.
  Product part(const Range& down, const Range& across, const Range& along) const {
    return {left.from(down.first, along.first),
            right.from(along.first, across.first),
            result.from(down.first, across.first),
            down.count,
            across.count,
            along.count,
            accumulate || along.first > 0,
            unscale,
            allow_tf32};
  }
};

class Gemm {
 public:
  explicit Gemm(const Backend& backend) : backend_(backend) {}
  virtual ~Gemm() = default;

  /// The scratch that suits products with a block of logits of `block_bytes`.
  virtual std::size_t scratch_bytes(std::size_t block_bytes) const = 0;

  void run(const Product& product, std::span<char> scratch) const {
    if (product.rows == 0 || product.columns == 0) return;
    if (observer) observer(product);
    if (product.inner > 0) return multiply(product, scratch);
    if (product.accumulate) return;
    launch(backend_, CopyJob::zeros({product.result}, product.rows, product.columns));
  }

  /// Writes a block of the layer's logits to `target`, by way of `unrounded`. That is `target`
  /// itself, unless the layer `needs_unrounded`.
  void compute_logits(const LayerBlock& layer, std::int64_t columns, const Matrix& target,
                      const Matrix& unrounded, std::span<char> scratch) const {
    const std::int64_t rows = layer.live.most;
    const bool has_bias = layer.bias.data != nullptr;
    if (has_bias) launch(backend_, CopyJob{{layer.bias}, {unrounded}, rows, columns});
    run({.left = {layer.hidden},
         .right = {layer.weight, true},
         .result = unrounded,
         .rows = rows,
         .columns = columns,
         .inner = layer.features,
         .accumulate = has_bias,
         .allow_tf32 = layer.allow_tf32,
         .tokens = layer.live},
        scratch);
    if (unrounded.type != target.type)
      launch(backend_, CopyJob{{unrounded}, {target}, rows, columns});
  }

  /// A product with fewer rows than this is slower than one that is padded to this many.
  virtual int least_rows() const { return 1; }

  /// Does any set-up that allocates or may fail. It runs before a call writes anything.
  virtual void start() {}

  /// For tests: sees each product of this Gemm. Hopper's counted Gemm is another object.
  std::function<void(const Product&)> observer;

 protected:
  /// No extent is 0.
  virtual void multiply(const Product& product, std::span<char> scratch) const = 0;

  const Backend& backend_;
};

std::unique_ptr<Gemm> make_gemm(const Backend& backend);
/// By Kokkos Kernels, if the build has that and Kokkos is running. Otherwise by a BLAS.
std::unique_ptr<Gemm> make_kokkos_gemm(const Backend& backend);
/// Defined if Kokkos has CUDA.
std::unique_ptr<Gemm> make_cublas_gemm(const Backend& backend);
/// Defined if the build has CUTLASS. This Gemm is counted. It serves the products of a bfloat16
/// layer, if all matrices have rows on 16-byte boundaries.
std::unique_ptr<Gemm> make_hopper_gemm(const Backend& backend);

/// The name of the host's BLAS, such as its file's. It is empty if there is none.
std::string host_blas();

}  // namespace kloss::detail
