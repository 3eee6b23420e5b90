// One matrix of logits, with everything that a sweep over it needs.
#pragma once

#include <cstdint>

#include "lanes/wide.hpp"
#include "sweep/packed_statistics.hpp"
#include "terms/row.hpp"
#include "terms/set_aside.hpp"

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

/// What a row's chosen columns come to, once its statistics are known.
struct ChosenResults {
  UnchosenFactors unchosen;  ///< these may be known before
  double divergence = 0;     ///< it may be beyond a float until it is weighted
  float bound = 0;           ///< on their gradient
};

/// What the caller's per-row arrays say about one row.
struct RowTask {
  Label label;
  float weight;
  float upstream;             ///< of the loss
  Terms<float> own_upstream;  ///< of each term's own output
  Temperatures temperatures;
  int number;  ///< in the caller's arrays
  ChosenResults chosen{};

  KLOSS_INLINE bool skipped() const { return label.column < 0; }
  KLOSS_INLINE bool has_gradient(const Denominators& denominators) const {
    return !skipped() && !denominators.no_gradient;
  }
  KLOSS_INLINE double value_if_skipped() const {
    return label.column == bad_row ? not_a_number : 0;
  }

  KLOSS_INLINE RowFactors factors(const Denominators& denominators, float scale = 1) const {
    RowFactors result{own_upstream, chosen.unchosen};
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

/// The columns that the caller's ids name.
struct ChosenColumns {
  int count = 0;
  /// For each of the caller's rows, in rising order. Padding is `no_column`, and so is one more.
  const int* columns = nullptr;
  float* logits = nullptr;          ///< [the block's rows, count]: x at those
  ListedColumns* listed = nullptr;  ///< [the block's rows], if the first round sets them aside

  KLOSS_INLINE const int* of(const RowTask& task) const {
    return columns + std::int64_t{task.number} * (count + 1);
  }
  KLOSS_INLINE ChosenCursor from(const RowTask& task, int column) const {
    return ChosenCursor::find(of(task), count, column);
  }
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
  ChosenColumns chosen{};

  /// This block, with the spec of one of its rows.
  KLOSS_INLINE Block for_row(std::int64_t row) const {
    Block block = *this;
    block.spec = spec_of_row(spec, tasks[row].temperatures);
    return block;
  }

  /// Where a column of the whole vocabulary is among these, or `no_column`.
  KLOSS_INLINE int place_of(int column) const {
    const int place = column - first_column;
    return place >= 0 && place < columns ? place : no_column;
  }
  KLOSS_INLINE int label_column(const RowTask& task) const { return place_of(task.label.column); }

  /// For chunks from one of these columns on.
  KLOSS_INLINE SetAside set_aside(const RowTask& task, int column) const {
    return {task.label.column,
            spec.sums_tail ? chosen.from(task, first_column + column) : ChosenCursor{}};
  }

  /// Gives `statistics` both models' x at `label`, one of these columns.
  KLOSS_INLINE void read_label(std::int64_t row, int label, Statistics<float>& statistics) const {
    statistics.label_logit = element(student, row, label);
    if (spec.has_teacher()) statistics.teacher_label_logit = element(teacher, row, label);
  }

  KLOSS_INLINE RowFactors factors(const RowTask& task) const {
    return task.factors(*denominators, denominators->gradient_scale);
  }
  KLOSS_INLINE RowGradient gradient_of(const RowTask& task, const Statistics<float>& row) const {
    return Row(spec, task.label, row).gradient(factors(task));
  }
};

}  // namespace kloss::detail
