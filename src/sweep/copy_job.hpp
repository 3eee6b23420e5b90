#pragma once

#include "sweep/block.hpp"

namespace kloss::detail {

/// The rows of a matrix that `order` lists, or else its first ones.
struct Rows {
  Matrix matrix;
  const int* order = nullptr;

  KLOSS_INLINE char* at(std::int64_t row, std::int64_t column) const {
    return matrix.at(order == nullptr ? row : order[row], column);
  }
};

/// Writes factor * source to the target, or adds it, rounding once. With a factor of 1 and equal
/// types, it moves bits.
struct CopyJob {
  Rows source;  ///< all ones if it has no data
  Rows target;
  std::int64_t rows;
  std::int64_t columns;
  Number factor{};  ///< one for each row
  bool accumulate = false;
  /// If given, a row without a gradient counts as zeros, whatever it holds.
  const RowTask* tasks = nullptr;
  const Denominators* denominators = nullptr;

  static CopyJob fill(const Rows& target, std::int64_t rows, std::int64_t columns, double value) {
    return {{}, target, rows, columns, {.constant = value}};
  }
};

}  // namespace kloss::detail
