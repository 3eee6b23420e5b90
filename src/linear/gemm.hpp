// Plain products of matrices, which are all row-major.
#pragma once

#include <any>
#include <memory>
#include <span>

#include "sweep/backend.hpp"

namespace kloss::detail {

/// [first, first + count) along one axis.
struct Range {
  std::int64_t first;
  std::int64_t count;

  /// Part `index` of [0, total), which is cut every `step`.
  static Range part(std::int64_t index, std::int64_t step, std::int64_t total) {
    return {index * step, Least{}(step, total - index * step)};
  }
};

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

  /// A part that starts past 0 on the inner axis adds to the parts before it.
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

  /// The scratch that suits products with a block of logits of `tile_bytes`.
  virtual std::size_t scratch_bytes(std::size_t tile_bytes) const = 0;

  void run(const Product& product, std::span<char> scratch) const {
    if (product.rows == 0 || product.columns == 0) return;
    if (product.inner > 0) return multiply(product, scratch);
    if (product.accumulate) return;
    backend_.run(CopyJob::fill({product.result}, product.rows, product.columns, 0));
  }

  /// A product of fewer rows than this takes longer than one of this many.
  virtual int least_rows() const { return 1; }

  /// Does whatever allocates or may fail, before a call writes anything.
  virtual void start() {}

 protected:
  /// No extent is 0.
  virtual void multiply(const Product& product, std::span<char> scratch) const = 0;

  const Backend& backend_;
};

/// `space` is the execution space instance that `backend` was made from.
std::unique_ptr<Gemm> make_gemm(const std::any& space, const Backend& backend);
/// What multiplies on the host, such as a library's file name. It is empty if nothing can.
std::string host_blas();

class EpilogueGemm;
/// Null unless the build and the device have one.
std::unique_ptr<EpilogueGemm> make_epilogue_gemm(const std::any& space);
bool has_epilogue_gemm(int device);

/// Defined if Kokkos has CUDA.
std::unique_ptr<Gemm> make_cublas_gemm(int device, const Backend& backend);

}  // namespace kloss::detail
