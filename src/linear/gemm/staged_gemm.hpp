#pragma once

#include "linear/gemm/gemm.hpp"

namespace kloss::detail {

/// Serves any product with a BLAS that knows only float32. Operands that the BLAS cannot take as
/// they are, such as 16-bit ones, are converted in scratch, one square at a time.
class StagedGemm : public Gemm {
 public:
  using Gemm::Gemm;

  std::size_t scratch_bytes(std::size_t block_bytes) const override;

 protected:
  /// All float32 and unscaled, with pitches that fit an int. A single column's rows are adjacent.
  virtual void multiply_floats(const Product& product) const = 0;

 private:
  void multiply(const Product& product, std::span<char> scratch) const override;
  Operand staged(const Operand& operand, std::int64_t rows, std::int64_t columns,
                 float* scratch) const;
};

}  // namespace kloss::detail
