#include "linear/gemm/staged_gemm.hpp"

#include <algorithm>
#include <climits>
#include <cmath>

namespace kloss::detail {
namespace {

/// The scratch holds one square of each operand and one of the result.
constexpr std::size_t bytes_per_cell = 3 * sizeof(float);
constexpr std::size_t least_edge = 16;
/// At this edge, widening a square takes a few percent of the time that multiplying it does.
constexpr std::size_t most_edge = 1024;

bool suits_blas(const Matrix& matrix) {
  return matrix.type == Type::float32 && matrix.pitch <= INT_MAX;
}

}  // namespace

std::size_t StagedGemm::scratch_bytes(std::size_t block_bytes) const {
  return std::clamp(block_bytes / 8, bytes_per_cell * least_edge * least_edge,
                    bytes_per_cell * most_edge * most_edge);
}

void StagedGemm::multiply(const Product& product, std::span<char> scratch) const {
  // Kokkos Kernels treats a matrix of one column as a packed vector, and ignores its pitch.
  if (suits_blas(product.left.matrix) && suits_blas(product.right.matrix) &&
      suits_blas(product.result) && product.unscale == nullptr && product.columns > 1) {
    return multiply_floats(product);
  }
  const std::int64_t edge = static_cast<std::int64_t>(std::sqrt(scratch.size() / bytes_per_cell)) &
                            -std::int64_t{least_edge};
  auto* const left = reinterpret_cast<float*>(scratch.data());
  float* const right = left + edge * edge;
  float* const sums = right + edge * edge;
  Number factor;
  if (product.unscale != nullptr) factor.vector = {const_cast<float*>(&product.unscale->factor)};

  for (std::int64_t i = 0; i * edge < product.rows; ++i) {
    for (std::int64_t j = 0; j * edge < product.columns; ++j) {
      const Range down = Range::part(i, edge, product.rows);
      const Range across = Range::part(j, edge, product.columns);
      const Matrix square{sums, across.count};
      for (std::int64_t k = 0; k * edge < product.inner; ++k) {
        const Product part = product.part(down, across, Range::part(k, edge, product.inner));
        multiply_floats({staged(part.left, part.rows, part.inner, left),
                         staged(part.right, part.inner, part.columns, right), square, part.rows,
                         part.columns, part.inner, k > 0});
      }
      launch(backend_, CopyJob{{square},
                               {product.result.from(down.first, across.first)},
                               down.count,
                               across.count,
                               factor,
                               product.accumulate});
    }
  }
}

Operand StagedGemm::staged(const Operand& operand, std::int64_t rows, std::int64_t columns,
                           float* scratch) const {
  if (operand.transposed) std::swap(rows, columns);
  const Matrix packed{scratch, columns};
  launch(backend_, CopyJob{{operand.matrix}, {packed}, rows, columns});
  return {packed, operand.transposed};
}

}  // namespace kloss::detail
