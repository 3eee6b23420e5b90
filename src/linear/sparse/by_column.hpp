// Sorts all rows' chosen entries by column, so that each row of the weight's gradient is one team's
// sum, in a fixed order. Each row's entries are sorted already, so this merges runs of rows.
#pragma once

#include "chosen/team_sort.hpp"
#include "rows/row_memory.hpp"

namespace kloss::detail {

/// Sorted runs of keys, each a column and the index of an entry. Each row has room for `pitch`
/// keys. A run starts in its first row's room, and that row has its length.
struct Runs {
  SortKey* keys;
  int* lengths;
  int pitch;
};

/// The number of `keys` below `key`.
KLOSS_INLINE int keys_below(const SortKey* keys, int count, SortKey key) {
  int low = 0;
  while (count > 0) {
    const int half = count / 2;
    const bool is_below = keys[low + half] < key;
    low += is_below ? half + 1 : 0;
    count = is_below ? count - half - 1 : half;
  }
  return low;
}

/// Makes a run of each row's entries in the block. A row whose gradient is 0 has none, nor
/// has one that is left to LongRows.
struct SeedRunsJob {
  static constexpr const char* label = "kloss::seed_runs";

  Block block;
  RowMemory rows;
  Runs runs;

  TeamGrid teams() const { return {block.rows, least_team_size}; }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const int row = team.league_rank();
    const RowTask& task = block.tasks[row];
    Range entries = rows.is_idle(block.spec, row) ? Range{} : block.entries_of(task);
    if (entries.count > runs.pitch) entries.count = 0;
    const int start = row * block.chosen.count;
    for (int i = team.team_rank(); i < entries.count; i += team.team_size()) {
      const auto entry = static_cast<int>(entries.first) + i;
      runs.keys[row * runs.pitch + i] =
          sort_key(block.chosen.of(task)[entry] - block.first_column, start + entry);
    }
    if (team.team_rank() == 0) runs.lengths[row] = static_cast<int>(entries.count);
  }
};

/// Merges each two runs of `run_rows` rows. All of their rows' teams share that work.
struct MergeRunsJob {
  static constexpr const char* label = "kloss::merge_runs";

  Runs from;
  Runs to;
  int rows;
  int run_rows;

  TeamGrid teams() const { return {rows, least_team_size * 2}; }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const int first_row = team.league_rank() & -(2 * run_rows);
    const int pair_rows = Least{}(2 * run_rows, rows - first_row);
    const int left_count = from.lengths[first_row];
    const int right_count = pair_rows > run_rows ? from.lengths[first_row + run_rows] : 0;
    const SortKey* const left = from.keys + first_row * from.pitch;
    const SortKey* const right = left + Least{}(run_rows, pair_rows) * from.pitch;
    const std::int64_t thread =
        std::int64_t{team.league_rank() - first_row} * team.team_size() + team.team_rank();
    if (thread == 0) to.lengths[first_row] = left_count + right_count;
    for (std::int64_t i = thread; i < left_count + right_count;
         i += std::int64_t{pair_rows} * team.team_size()) {
      const bool is_left = i < left_count;
      const std::int64_t own = is_left ? i : i - left_count;
      const SortKey key = (is_left ? left : right)[own];
      to.keys[first_row * to.pitch + own +
              keys_below(is_left ? right : left, is_left ? right_count : left_count, key)] = key;
    }
  }
};

/// One summand of a gradient: a row of the other operand, times a factor.
struct Summand {
  int row;
  float factor;
};

/// Turns the fully merged run into summands, and finds each column's first summand.
struct IndexColumnsJob {
  static constexpr const char* label = "kloss::index_columns";

  Block block;
  Runs run;
  const float* gradients;
  Summand* summands;
  int* starts;  ///< [width + 1]

  /// Each index takes one column, and an equal share of the entries.
  std::int64_t count() const { return Greatest{}(std::int64_t{block.width} + 1, block.rows * 32); }

  std::int64_t step = count();

  KLOSS_INLINE void operator()(std::int64_t index) const {
    const int total = block.rows > 0 ? run.lengths[0] : 0;
    if (index <= block.width)
      starts[index] = keys_below(run.keys, total, sort_key(static_cast<int>(index), 0));
    for (std::int64_t i = index; i < total; i += step) {
      const auto entry = static_cast<int>(minor_of(run.keys[i]));
      summands[i] = {entry / block.chosen.count, gradients[entry]};
    }
  }
};

}  // namespace kloss::detail
