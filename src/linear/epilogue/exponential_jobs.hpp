// The kernels around a GEMM that stores exponentials (terms/exponentials.hpp) in place of logits.
#pragma once

#include "linear/epilogue/epilogue_gemm.hpp"
#include "rows/slice.hpp"
#include "sweep/variant.hpp"
#include "terms/exponentials.hpp"

namespace kloss::detail {

inline constexpr int halves_per_access = wide_bytes / sizeof(bfloat16);

/// Computes each row's reference logit by a dot product, and clears `out_of_range`. It need not be
/// accurate, since the statistics do not depend on it.
struct ReferenceJob {
  static constexpr const char* label = "kloss::references";

  Block block;
  LayerBlock layer;
  Matrix ids;
  float* references;
  SharedState* state;

  TeamGrid teams() const { return {block.rows}; }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    constexpr int width = halves_per_access;
    const int row = team.league_rank();
    const RowTask& task = block.tasks[row];
    float logit = 0;
    if (!task.skipped() && block.columns > 0) {
      const int column = likely_column(task);
      team.sum(layer.features / width, logit, [&](int i, float& sum) {
        sum += (unpack(load_wide<bfloat16, width>(layer.hidden.at(row, i * width))) *
                unpack(load_wide<bfloat16, width>(layer.weight.at(column, i * width))))
                   .fold();
      });
      if (layer.bias.data != nullptr) logit += element(layer.bias, 0, column);
    }
    if (team.team_rank() != 0) return;
    references[row] = fabsf(logit) < infinity ? logit : 0;
    if (row == 0) state->out_of_range = false;
  }

  /// The label's column if this rank holds it, or else the first id's, or else the first column.
  KLOSS_INLINE int likely_column(const RowTask& task) const {
    int column = block.label_column(task);
    if (column == no_column && ids.data != nullptr)
      column = block.place_of(static_cast<int>(ids.row(task.number).integer(0)));
    return column != no_column ? column : 0;
  }
};

/// A block whose `gradient` holds exponentials, and whose rows have their statistics.
struct Exponentials {
  Block block;
  RowMemory memory;
  const float* references;

  /// Whether only a row's chosen columns have a gradient. A factor of 0 would erase it.
  static KLOSS_INLINE bool is_only_chosen(const RowTask& task, const RowGradient& gradient) {
    return task.chosen.bound != 0 && gradient.exp_factor() == 0;
  }
};

/// Replaces the exponentials by the gradient, which smoothing and the entropy's gradient need.
struct RewriteJob {
  static constexpr const char* label = "kloss::rewrite";
  using Narrowed = Variant<bfloat16, feature::linear | feature::no_teacher | feature::smoothing |
                                         feature::entropy | feature::rare |
                                         feature::row_temperatures | feature::chosen>;

  Exponentials stored;
  Slicing slicing{stored.block};

  TeamGrid teams() const { return {stored.block.rows * slicing.slices}; }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const int row = team.league_rank() / slicing.slices;
    const Block block = Narrowed::narrow(stored.block).for_row(row);
    const RowTask task = block.tasks[row];
    if (task.skipped()) return;
    const Statistics<float> statistics = stored.memory.statistics[row].load(block.spec);
    const RowGradient gradient = block.gradient_of(task, statistics);
    const StoredRow exponentials(block.spec, gradient, statistics, stored.references[row]);
    Slice<bfloat16>(block, slicing, row, team.league_rank() % slicing.slices)
        .transform<Narrowed::chunks_per_batch>(
            team, [&](const Chunk<Slice<bfloat16>::Lanes>& chunk)
                      KLOSS_LAMBDA_INLINE { return exponentials.gradient(chunk); });
  }
};

/// Writes zeros over each row in which only the chosen columns have a gradient.
struct ClearJob {
  static constexpr const char* label = "kloss::clear";

  Exponentials stored;

  TeamGrid teams() const { return {stored.block.rows}; }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    constexpr int width = halves_per_access;
    const int row = team.league_rank();
    const Block block = stored.block.for_row(row);
    const RowTask task = block.tasks[row];
    if (task.skipped()) return;
    const Statistics<float> statistics = stored.memory.statistics[row].load(block.spec);
    if (!Exponentials::is_only_chosen(task, block.gradient_of(task, statistics))) return;
    for (int i = team.team_rank() * width; i < block.columns; i += team.team_size() * width)
      store_wide(block.gradient.at(row, i), Stored<bfloat16, width>{});
  }
};

/// Computes each row's factor, and writes the label's column from its logit. Sets `out_of_range` if
/// any row's gradient cannot be had from its exponentials.
struct FactorJob {
  static constexpr const char* label = "kloss::factors";

  Exponentials stored;
  float* factors;
  bool rewritten;  ///< a RewriteJob has run, so the factors are 1
  /// The end of this rank's columns. A row's blocks share one factor, so each checks the label.
  int end_column;

  std::int64_t count() const { return stored.block.rows; }

  KLOSS_INLINE void operator()(std::int64_t row) const {
    const RowTask task = stored.block.tasks[row];
    factors[row] = 0;
    if (task.label.column == ignored_row) return;
    if (!task.has_gradient(*stored.block.denominators) || !finish_row(row, task))
      stored.memory.state->out_of_range = true;
  }

  /// Returns whether the row is in range.
  KLOSS_INLINE bool finish_row(std::int64_t row, const RowTask& task) const {
    const Block block = stored.block.for_row(row);
    const Statistics<float> statistics = stored.memory.statistics[row].load(block.spec);
    const RowGradient gradient = block.gradient_of(task, statistics);
    const StoredRow exponentials(block.spec, gradient, statistics, stored.references[row]);
    const float factor = factors[row] =
        rewritten || Exponentials::is_only_chosen(task, gradient) ? 1 : exponentials.factor();
    if (!exponentials.in_range(factor) || !(statistics.student_sum > 0)) return false;
    if (task.chosen.bound != 0 && !StoredRow::is_storable(task.chosen.bound / factor)) return false;

    if (task.label.column < block.first_column || task.label.column >= end_column) return true;
    const float value = gradient.at_column(statistics.label_logit, task.label.column, task.label);
    const float unscaled = value == 0 ? 0 : value / factor;
    if (const int column = block.label_column(task); column != no_column)
      *reinterpret_cast<bfloat16*>(block.gradient.at(row, column)) = narrow<bfloat16>(unscaled);
    return StoredRow::is_storable(unscaled);
  }
};

}  // namespace kloss::detail
