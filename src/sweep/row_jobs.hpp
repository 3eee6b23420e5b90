// The steps around a sweep that do a little for each row.
#pragma once

#include <algorithm>

#include "sweep/block.hpp"

namespace kloss::detail {

/// Or a bad id or temperature.
struct BadLabel {
  enum Cause : char {
    of_label,
    of_student_temperature,
    of_teacher_temperature,
    of_id,
    of_repeated_id
  };

  bool found;
  Cause cause;
  float temperature;
  std::int64_t row;
  std::int64_t label;
  std::int64_t vocab_size;
};

/// The inverse of the gradient's scale, beside the other scalars that a GEMM then reads from
/// memory.
struct Unscale {
  float factor;
  float zero;
  float one;
};

/// What a context keeps where its kernels run. It starts as zeros.
struct SharedState {
  Denominators denominators;
  Unscale unscale;
  BadLabel bad_label;              ///< the first since the last check
  BadLabel latest_bad_label;       ///< this rank's first in the latest call
  unsigned arrivals;               ///< teams that have finished their rows; 0 between kernels
  bool out_of_range;               ///< of the latest block's stored exponentials
  std::int64_t blocks_made_again;  ///< for that reason, since the context was made
};

/// A team takes this many rows, whatever the thread count, so sums over rows keep their order.
inline constexpr int rows_per_team = 128;

/// What `prepare` sums over rows. Each such sum is also the rule of its own reduction.
struct RowCounts {
  double count = 0;
  double class_weight = 0;
  int first_bad_row = no_column;

  static KLOSS_INLINE RowCounts identity() { return {}; }
  static KLOSS_INLINE void join(RowCounts& into, const RowCounts& part) {
    into.count += part.count;
    into.class_weight += part.class_weight;
    into.first_bad_row = Least{}(into.first_bad_row, part.first_bad_row);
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

  /// A call without rows still writes its loss.
  static std::int64_t teams(std::int64_t rows) {
    return rows == 0 ? 1 : divide_up(rows, rows_per_team);
  }
};

/// Where the teams of a single read post their statistics. It must be blank when they start.
struct Mailbox {
  std::uint32_t* words = nullptr;
  std::int64_t count = 0;
};

/// What a row's ids, and the values given at them, add to its task.
struct ChosenRow {
  BadLabel fault;
  float upstream;  ///< the sum of its log-probabilities'
  UnchosenFactors unchosen;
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
  std::int64_t ignore_index = 0;
  std::int64_t vocab_size = 0;
  Number upstream;
  Terms<Vector> own_upstream;
  bool has_own_upstream = false;
  bool mean = false;  ///< else the sums are divided by `divisor`
  Number divisor;
  bool ranks_report = false;  ///< a bad label is reported once the ranks have exchanged theirs
  Mailbox mailbox;            ///< blanked on the way, which saves a launch
  const ChosenRow* chosen = nullptr;
};

/// One round's encoded statistics, as [part][row][word]. The parts are slices, or ranks.
struct Parts {
  LossSpec spec;
  Fields round;
  const std::uint32_t* words;
  int count;
  std::int64_t stride;
};

/// What the ranks exchange in one round. Each message is a BadLabel, then each row's words.
struct Messages {
  char* first;
  std::int64_t bytes;  ///< of one
  int count;

  static std::int64_t bytes_for(std::int64_t words) {
    return std::int64_t{sizeof(BadLabel)} + round_up(words * 4, 16);
  }
  static KLOSS_INLINE std::uint32_t* words_of(BadLabel* header) {
    return reinterpret_cast<std::uint32_t*>(header + 1);
  }
  KLOSS_INLINE BadLabel* header(int rank) const {
    return reinterpret_cast<BadLabel*>(first + rank * bytes);
  }

  KLOSS_INLINE BadLabel first_bad_label() const {
    BadLabel result{};
    for (int rank = 0; rank < count; ++rank) {
      const BadLabel& bad = *header(rank);
      if (bad.found && (!result.found || bad.row < result.row)) result = bad;
    }
    return result;
  }
};

/// Where a block stands among the blocks that make up this rank's columns.
struct BlockPlace {
  bool first = true;
  bool last = true;
};

/// Merges each row's slices. The result goes to `carry` until the last block, and then to the row's
/// statistics or, if there is one, to this rank's message.
struct MergeJob {
  Parts parts;
  RowMemory memory;
  BlockPlace place;
  Statistics<double>* carry;
  BadLabel* message = nullptr;
};

/// Merges each run of `group` parts into one, so that many threads share a row of many parts.
struct FoldJob {
  Parts parts;
  const RowTask* tasks;
  std::int64_t rows;
  int group;
  std::uint32_t* words;
};

/// Merges all ranks' messages into each row's statistics.
struct CollectJob {
  Parts parts;
  RowMemory memory;
  Messages messages;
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
};

/// Sets the gradient's scale to the power of two that brings these rows' largest element near the
/// top of float16's range. Unscaled, a typical element is below its bottom.
struct ScaleJob {
  LossSpec spec;
  RowMemory memory;
  bool before_statistics;  ///< those of a row that is sure of one column stand in
};

}  // namespace kloss::detail
