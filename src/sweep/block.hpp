// One matrix of logits, with everything that a sweep over it needs.
#pragma once

#include <cstdint>

#include "lanes/storage.hpp"
#include "terms/divergences.hpp"
#include "terms/labels.hpp"

namespace kloss::detail {

/// Rows are numbered by an int in a launch.
inline constexpr std::int64_t most_rows = 1 << 30;

/// In place of a label's column: rows that a sweep does not read, and whose gradient is 0.
inline constexpr int dropped_row = -1;
inline constexpr int bad_row = -2;

/// What the sums over rows are multiplied by.
struct Denominators {
  Terms<double> inverse;
  Terms<float> factor;  ///< `inverse`, times the term's weight
  std::int64_t count;
  float gradient_scale;  ///< 1, except on the way to a float16 GEMM
  bool empty;            ///< no rows, or a denominator of 0: the loss is 0 whatever the rows hold
  bool no_gradient;      ///< so is the gradient
};

/// What the caller's per-row arrays say about one row.
struct RowTask {
  Label label;
  float weight;
  float upstream;             ///< of the loss
  Terms<float> own_upstream;  ///< of each term's own output
  Temperatures temperatures;

  KLOSS_INLINE bool skipped() const { return label.column < 0; }

  /// How much of each term's gradient the row gets.
  KLOSS_INLINE Terms<float> factors(const Denominators& denominators, float scale = 1) const {
    Terms<float> result = own_upstream;
    for_each_term(
        [&](float& sum, float factor)
            KLOSS_LAMBDA_INLINE { sum = (sum + weighted(factor, weight * upstream)) * scale; },
        result, denominators.factor);
    return result;
  }
};

/// What a call makes: `forward` the first, and `backward` the second.
struct Work {
  bool statistics = false;
  bool gradient = false;

  bool both() const { return statistics && gradient; }
};

struct Block {
  LossSpec spec;
  Matrix student;
  Matrix teacher;
  Matrix gradient;
  bool accumulate = false;

  std::int64_t rows = 0;
  int columns = 0;       ///< of the vocabulary
  int width = 0;         ///< with the padding
  int first_column = 0;  ///< column 0's number in the whole vocabulary

  const RowTask* tasks = nullptr;
  const Denominators* denominators = nullptr;

  /// This block, with the spec of one of its rows.
  KLOSS_INLINE Block for_row(std::int64_t row) const {
    Block block = *this;
    block.spec = spec_of_row(spec, tasks[row].temperatures);
    return block;
  }

  /// The label's place among these columns, or `no_column`.
  KLOSS_INLINE int label_column(const RowTask& task) const {
    const int column = task.label.column - first_column;
    return column >= 0 && column < columns ? column : no_column;
  }

  KLOSS_INLINE Terms<float> factors(const RowTask& task) const {
    return task.factors(*denominators, denominators->gradient_scale);
  }
};

}  // namespace kloss::detail
