#pragma once

#include "simd/wide.hpp"

namespace kloss::detail {

/// For a matrix of float16 distances: the float32 origin of each run of a row's columns. For any
/// other matrix, `values` is null.
struct RunOrigins {
  /// A run's columns are a multiple of this, so that no chunk lies in two runs.
  static constexpr int granule = 8;
  /// No run's maximum counts as lower, so that the distance of -inf is -inf.
  static constexpr float floor = -FLT_MAX;
  /// The origin lies this far below the run's maximum. The likely columns' distances then have
  /// either sign, which halves their rounding error.
  static constexpr float depth = 1;

  float* values = nullptr;  ///< [rows, runs]
  int runs = 0;
  std::uint32_t reciprocal = 0;  ///< 2^32 over a run's granules, which spares a division

  static RunOrigins of_runs(int columns, int run_columns) {
    const auto granules = static_cast<std::uint32_t>(run_columns / granule);
    return {nullptr, divide_up(columns, run_columns), UINT32_MAX / granules + 1};
  }

  KLOSS_INLINE float* of_row(std::int64_t row) const { return values + row * runs; }
  KLOSS_INLINE unsigned run_of(unsigned column) const {
#ifdef __CUDA_ARCH__
    return __umulhi(column / granule, reciprocal);
#else
    return static_cast<unsigned>(std::uint64_t{column / granule} * reciprocal >> 32);
#endif
  }
  /// A column outside the row counts as in the nearest run.
  KLOSS_INLINE float& of(std::int64_t row, int column) const {
    return of_row(row)[Least{}(static_cast<int>(run_of(Greatest{}(column, 0))), runs - 1)];
  }

  static KLOSS_INLINE float origin_for(float maximum) { return maximum - depth; }

  /// The logits, from what the matrix holds at `column` and in the rest of its chunk.
  template <class Lanes>
  KLOSS_INLINE Lanes logits(std::int64_t row, int column, const Lanes& stored) const {
    return values == nullptr ? stored : stored + of(row, column);
  }
};

}  // namespace kloss::detail
