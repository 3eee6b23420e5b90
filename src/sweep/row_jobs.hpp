// The steps around a sweep that do a little for each row.
#pragma once

#include <algorithm>

#include "sweep/shared_state.hpp"

namespace kloss::detail {

/// A team takes this many rows, whatever the thread count, so sums over rows keep their order.
inline constexpr int rows_per_team = 128;

/// What `prepare` sums over rows. Each such sum is also the rule of its own reduction.
struct RowCounts {
  double count = 0;
  double class_weight = 0;
  float largest_class_weight = 0;  ///< of those that are summed, here or by the sweep
  int first_bad_row = no_column;
  Digests digests{};

  static KLOSS_INLINE RowCounts identity() { return {}; }
  static KLOSS_INLINE void join(RowCounts& into, const RowCounts& part) {
    into.count += part.count;
    into.class_weight += part.class_weight;
    into.largest_class_weight = Greatest{}(into.largest_class_weight, part.largest_class_weight);
    into.first_bad_row = Least{}(into.first_bad_row, part.first_bad_row);
    into.digests.join(part.digests);
  }
};

/// What `finish` sums over rows.
struct RowSums {
  Terms<double> terms;
  int bad_rows = 0;

  static KLOSS_INLINE RowSums identity() { return {}; }
  static KLOSS_INLINE void join(RowSums& into, const RowSums& part) {
    for_each_term([](double& sum, double more) { sum += more; }, into.terms, part.terms);
    into.bad_rows += part.bad_rows;
  }
};

/// Where one team leaves either for the last team to add up.
struct TeamSums {
  alignas(double) char room[std::max(sizeof(RowCounts), sizeof(RowSums))];
};

/// The per-row memory of one call.
struct RowMemory {
  std::int64_t rows = 0;
  RowTask* tasks = nullptr;
  PackedStatistics* statistics = nullptr;
  TeamSums* team_sums = nullptr;
  SharedState* state = nullptr;
  DataError* report = nullptr;  ///< in memory that the host can read at any time

  /// A call without rows still writes its loss.
  static std::int64_t teams(std::int64_t rows) {
    return rows == 0 ? 1 : divide_up(rows, rows_per_team);
  }
};

/// Where the teams of a single read post their statistics. It must be blank when they start.
struct Mailbox {
  std::uint32_t* words = nullptr;
  std::int64_t count = 0;
  int row_words = 0;  ///< of each row's own statistics, which `finish` waits for
};

/// What a row's ids, and the values given at them, add to its task.
struct ChosenRow {
  DataError error;
  float upstream;  ///< the sum of its log-probabilities'
  UnchosenFactors unchosen;
  std::uint32_t digest;  ///< of the ids, and of the values at them
  bool lacks_teacher;    ///< a top-k teacher lists no id, which drops the row
};

/// Reads the caller's per-row arrays into tasks, and works out the denominators.
struct PrepareJob {
  Terms<float> weights;
  Vector labels;
  Vector mask;
  Number row_weights;
  Number student_temperatures;
  Number teacher_temperatures;
  const float* class_weights = nullptr;
  bool smoothed = false;
  std::int64_t ignore_index = 0;
  std::int64_t vocab_size = 0;
  Number upstream;
  Terms<Vector> own_upstream;
  bool has_own_upstream = false;
  bool mean = false;  ///< else the sums are divided by `divisor`
  Number divisor;
  bool ranks_report = false;  ///< an error is reported once the ranks have exchanged theirs
  std::uint32_t options_digest = 0;
  Mailbox mailbox;  ///< blanked on the way, which saves a launch
  const ChosenRow* chosen = nullptr;
};

/// Turns each row's statistics into the outputs.
struct FinishJob {
  LossSpec spec;
  Vector row_loss;
  Vector loss;
  Terms<Vector> rows;
  Terms<Vector> reduced;
  Vector argmax;
  Vector count;
  Vector mean_logit;
  Vector log_sum_squares;
  std::int64_t vocab_size;
  bool beside_gradient = false;  ///< the kernel before it writes nothing else but posted statistics
};

/// Reports that a function of each row's terms has mixed rows, if `mixed` is set.
struct MixedRowsJob {
  const bool* mixed;
  DataError* report;
};

/// Sets the gradient's scale to the power of two that brings these rows' largest element near the
/// top of float16's range. Unscaled, a typical element is below its bottom.
struct ScaleJob {
  LossSpec spec;
  RowMemory memory;
  bool before_statistics;  ///< those of a row that is sure of one column stand in
};

}  // namespace kloss::detail
