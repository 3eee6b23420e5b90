// The kernels of LongRows. They find a row's chosen values by its index in the caller's arrays.
#pragma once

#include "linear/skipping/partition.hpp"
#include "linear/sparse/features.hpp"

namespace kloss::detail {

/// For a Partition. It also copies the tasks in their new order, with the other rows ignored.
struct IsLongRow {
  Block block;
  RowMemory rows;
  int most_entries;
  bool for_gradient;
  RowTask* tasks;

  KLOSS_INLINE bool operator()(int row) const {
    const RowTask& task = rows.tasks[row];
    return !task.skipped() && block.entries_of(task).count > most_entries &&
           !(for_gradient && rows.is_idle(block.spec, row));
  }

  KLOSS_INLINE void place(int row, int index, bool is_live) const {
    tasks[index] = rows.tasks[row];
    if (!is_live) tasks[index].label.column = ignored_row;
  }
};

/// Copies the chosen logits out of a block.
struct PickJob {
  static constexpr const char* label = "kloss::pick";

  Block block;
  float* logits;

  TeamGrid teams() const { return {block.rows}; }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const RowTask& task = block.tasks[team.league_rank()];
    if (task.skipped()) return;
    const Range entries = block.entries_of(task);
    float* const target = logits + std::int64_t{task.number} * block.chosen.count;
    for (std::int64_t i = entries.first + team.team_rank(); i < entries.first + entries.count;
         i += team.team_size()) {
      target[i] =
          element(block.student, team.league_rank(), block.place_of(block.chosen.of(task)[i]));
    }
  }
};

/// Fills a block with its gradient, which is 0 but at the chosen columns.
struct SpreadJob {
  static constexpr const char* label = "kloss::spread";

  Block block;
  const float* gradients;
  LiveRows live;

  TeamGrid teams() const { return {block.rows}; }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const int row = team.league_rank();
    if (row >= round_up(live.count(), +LiveRows::granule)) return;
    with_storage(block.gradient.type, [&]<class T>(T) KLOSS_LAMBDA_INLINE {
      T* const target = reinterpret_cast<T*>(block.gradient.at(row));
      for (int i = team.team_rank() * Features::parts; i < block.columns;
           i += team.team_size() * Features::parts)
        store_wide(target + i, pack<T>(Features(0)));
      const RowTask& task = block.tasks[row];
      if (task.skipped()) return;
      team.team_barrier();
      const Range entries = block.entries_of(task);
      const float* const source = gradients + std::int64_t{task.number} * block.chosen.count;
      for (std::int64_t i = entries.first + team.team_rank(); i < entries.first + entries.count;
           i += team.team_size()) {
        target[block.place_of(block.chosen.of(task)[i])] =
            narrow<T>(source[i] * block.denominators->gradient_scale);
      }
    });
  }
};

}  // namespace kloss::detail
