// The steps around a sweep that do a little for each row.
#pragma once

#include "sweep/block.hpp"

namespace kloss::detail {

struct BadLabel {
  bool found;
  std::int64_t row;
  std::int64_t label;
  std::int64_t vocab_size;
};

/// What a context keeps where its kernels run. It starts as zeros.
struct SharedState {
  Denominators denominators;
  BadLabel bad_label;  ///< the first since the last check
  unsigned arrivals;   ///< teams that have finished their rows; 0 between kernels
};

/// A team takes this many rows, whatever the thread count, so sums over rows keep their order.
inline constexpr int rows_per_team = 128;

/// Sums over one team's rows.
struct RowSums {
  Terms<double> terms;
  double count = 0;
  double class_weight = 0;
  int first_bad_row = no_column;
};

/// The per-row memory of one call.
struct RowMemory {
  std::int64_t rows = 0;
  RowTask* tasks = nullptr;
  RowStatistics* statistics = nullptr;
  RowSums* team_sums = nullptr;
  SharedState* state = nullptr;

  /// A call without rows still writes its loss.
  static std::int64_t teams(std::int64_t rows) {
    return rows == 0 ? 1 : divide_up(rows, rows_per_team);
  }
};

/// Reads the caller's per-row arrays into tasks, and works out the denominators.
struct PrepareJob {
  Terms<float> weights;
  Vector labels;
  Vector mask;
  Number row_weights;
  const float* class_weights = nullptr;
  std::int64_t ignore_index = 0;
  std::int64_t vocab_size = 0;
  Number upstream;
  Terms<Vector> own_upstream;
  bool has_own_upstream = false;
  bool mean = false;  ///< else the sums are divided by `divisor`
  Number divisor;
};

/// Merges each row's encoded parts in order. The parts are slices, or ranks.
struct MergeJob {
  Plan plan;
  Fields round;
  std::int64_t rows;
  const std::uint32_t* parts;
  int count;
  std::int64_t part_stride;
  // The result goes to one of these.
  RowStatistics* statistics = nullptr;
  std::uint32_t* encoded = nullptr;
};

/// Turns each row's statistics into the outputs.
struct FinishJob {
  Plan plan;
  Vector row_loss;
  Vector loss;
  Terms<Vector> rows;
  Terms<Vector> reduced;
  Vector argmax;
  Vector count;
};

struct RescaleJob {
  Matrix values;
  std::int64_t rows;
  std::int64_t columns;
  Number factor;
};

}  // namespace kloss::detail
