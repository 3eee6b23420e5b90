// One matrix of logits, with everything that a sweep over it needs.
#pragma once

#include <cstdint>

#include "rows/packed_statistics.hpp"
#include "rows/run_origins.hpp"
#include "simd/wide.hpp"
#include "terms/row.hpp"
#include "terms/set_aside.hpp"

namespace kloss::detail {

/// A launch numbers its rows with an int.
inline constexpr std::int64_t most_rows = 1 << 30;

/// These replace the label's column in rows that a sweep skips, and whose gradient is 0.
inline constexpr int ignored_row = -1;
inline constexpr int bad_row = -2;

/// [first, first + count) along one axis.
struct Range {
  std::int64_t first;
  std::int64_t count;

  /// Part `index` of [0, total), when that is cut every `step`.
  static Range part(std::int64_t index, std::int64_t step, std::int64_t total) {
    return {index * step, Least{}(step, total - index * step)};
  }
};

/// What the sums over rows are multiplied by.
struct Denominators {
  Terms<double> inverse;
  Terms<float> factor;   ///< `inverse` times the term's weight
  std::int64_t count;    ///< of the rows that are not ignored
  float gradient_scale;  ///< 1, except on the way to a float16 GEMM
  bool no_gradient;      ///< no row counts or a denominator is 0, and no term has its own upstream

  /// The inverse that every term but the cross-entropy has.
  KLOSS_INLINE double per_row() const { return inverse.z_loss; }
};

/// The results of a row's chosen columns.
struct ChosenResults {
  UnchosenFactors unchosen;  ///< for some divergences, these are known before the statistics
  /// A double, since it may exceed a float until it is weighted. A DivergenceJob also writes it.
  double divergence = 0;
  float bound = 0;  ///< on the gradient of the chosen columns
  int classes = 0;  ///< with `among`, the columns that the row's softmax runs over
};

/// What the caller's per-row arrays say about one row.
struct RowTask {
  Label label;
  float weight;
  float upstream;              ///< the gradient by the loss
  Terms<float> term_upstream;  ///< the gradient by each term's per-row output
  Temperatures temperatures;
  int number;               ///< the row's index in the caller's arrays
  float function_loss = 0;  ///< what the function of token_loss returned for this row
  ChosenResults chosen{};

  KLOSS_INLINE bool skipped() const { return label.column < 0; }
  KLOSS_INLINE bool has_gradient(const Denominators& denominators) const {
    return !skipped() && !denominators.no_gradient;
  }
  KLOSS_INLINE double value_if_skipped() const {
    return label.column == bad_row ? not_a_number : 0;
  }

  KLOSS_INLINE std::int64_t classes(std::int64_t vocab_size) const {
    return chosen.classes > 0 ? chosen.classes : vocab_size;
  }
  /// The row's own spec. With `among`, its smoothing is spread over its own classes.
  KLOSS_INLINE LossSpec own_spec(const LossSpec& spec, std::int64_t vocab_size) const {
    LossSpec own = spec_of_row(spec, temperatures);
    if (chosen.classes > 0)
      own.uniform_share *= static_cast<float>(vocab_size) / static_cast<float>(chosen.classes);
    return own;
  }

  KLOSS_INLINE RowFactors factors(const Denominators& denominators, float scale = 1) const {
    RowFactors result{term_upstream, chosen.unchosen};
    for_each_term(
        [&](float& sum, float factor)
            KLOSS_LAMBDA_INLINE { sum = (sum + weighted(factor, weight * upstream)) * scale; },
        result, denominators.factor);
    return result;
  }
};

/// What a call computes: `forward` the statistics, `backward` the gradient, and other verbs both.
struct Work {
  bool statistics = false;
  bool gradient = false;

  bool both() const { return statistics && gradient; }
};

/// The columns that the caller's ids name.
struct ChosenColumns {
  int count = 0;
  /// [the caller's rows, count + 1], in rising order. Padding and the last entry are `no_column`.
  const int* columns = nullptr;
  float* logits = nullptr;          ///< [the block's rows, count]: x at those columns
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
  int columns = 0;       ///< without the padding
  int width = 0;         ///< with the padding
  int first_column = 0;  ///< the index of column 0 in the whole vocabulary

  const RowTask* tasks = nullptr;
  const Denominators* denominators = nullptr;
  ChosenColumns chosen{};
  /// If a model has these, its matrix holds float16 distances. The gradient is then bfloat16.
  RunOrigins student_origins{};
  RunOrigins teacher_origins{};
  const int* teacher_order = nullptr;  ///< if given, where each row is in `teacher`

  KLOSS_INLINE std::int64_t teacher_row(std::int64_t row) const {
    return teacher_order != nullptr ? teacher_order[row] : row;
  }

  /// This block, with one row's temperatures in its spec.
  KLOSS_INLINE Block for_row(std::int64_t row) const {
    Block block = *this;
    block.spec = spec_of_row(spec, tasks[row].temperatures);
    return block;
  }

  /// The index in this block of a column of the whole vocabulary, or `no_column`.
  KLOSS_INLINE int place_of(int column) const {
    const int place = column - first_column;
    return place >= 0 && place < columns ? place : no_column;
  }
  /// Those of a row's chosen columns that lie in this block.
  KLOSS_INLINE Range entries_of(const RowTask& task) const {
    const int* const first = chosen.from(task, first_column).place;
    return {first - chosen.of(task), chosen.from(task, first_column + columns).place - first};
  }
  KLOSS_INLINE int label_column(const RowTask& task) const { return place_of(task.label.column); }

  /// The set-aside columns, for chunks that start at `column` of this block or later.
  KLOSS_INLINE SetAside set_aside(const RowTask& task, int column) const {
    return {task.label.column,
            spec.sums_tail ? chosen.from(task, first_column + column) : ChosenCursor{}};
  }

  /// Copies both models' x at `label`, a column of this block, into `statistics`.
  KLOSS_INLINE void read_label(std::int64_t row, int label, Statistics<float>& statistics) const {
    statistics.label_logit = student_origins.logits(row, label, element(student, row, label));
    if (spec.has_teacher())
      statistics.teacher_label_logit =
          teacher_origins.logits(row, label, element(teacher, teacher_row(row), label));
  }

  /// Copies one of a row's chosen logits to `chosen.logits`, if its column is in this block.
  KLOSS_INLINE void gather_chosen(std::int64_t row, std::int64_t entry) const {
    const int column = place_of(chosen.of(tasks[row])[entry]);
    if (column == no_column) return;
    chosen.logits[row * chosen.count + entry] = element(student, row, column);
  }

  /// What the gradient is added to, at a column of the whole vocabulary.
  KLOSS_INLINE float former_gradient(std::int64_t row, int column) const {
    const int place = place_of(column);
    return accumulate && place != no_column ? element(gradient, row, place) : 0;
  }

  KLOSS_INLINE RowFactors factors(const RowTask& task) const {
    return task.factors(*denominators, denominators->gradient_scale);
  }
  KLOSS_INLINE RowGradient gradient_of(const RowTask& task, const Statistics<float>& row) const {
    return Row(spec, task.label, row).gradient(factors(task));
  }
};

}  // namespace kloss::detail
