#pragma once

#include "chosen/chosen_call.hpp"

namespace kloss::detail {

/// Joins threads' sums that are all relative to the same maximum.
struct AddSums {
  const LossSpec& spec;

  KLOSS_INLINE Statistics<double> identity() const { return {}; }
  KLOSS_INLINE void join(Statistics<double>& into, const Statistics<double>& part) const {
    join_fields(spec, Fields::sums, into, part);
  }
};

/// The first round of some of a row's chosen logits, without the label's. `fetch(entry)` runs
/// before an entry is read.
template <class Team, class Fetch>
KLOSS_INLINE Statistics<float> reduce_chosen(const Team& team, const LossSpec& spec,
                                             const Block& block, std::int64_t row,
                                             const Range& entries, Fetch fetch) {
  const RowTask& task = block.tasks[row];
  const int* const columns = block.chosen.of(task) + entries.first;
  const float* const logits = block.chosen.logits + row * block.chosen.count + entries.first;
  const auto count = static_cast<int>(entries.count);
  const int label = task.label.column;
  const auto counts = [&](int i) { return columns[i] != no_column && columns[i] != label; };

  Statistics<float> result = empty_statistics<float>(spec);
  result.student_max = team.greatest(count, spec.student.floor, [&](int i, float& max) {
    fetch(static_cast<int>(entries.first) + i);
    if (counts(i)) max = Greatest{}(max, logits[i]);
  });
  const Accumulator accumulator(spec, Fields::first_round, result);
  const Statistics<double> sums =
      team.reduce(count, AddSums{spec}, [&](int i, Statistics<double>& part) {
        if (counts(i)) accumulator.add(Chunk<Single>{logits[i], 0, columns[i], 0, 1}, part);
      });
  copy_fields(spec, Fields::sums, result, sums);
  return result;
}

/// Reduces the student's logits at a top-k teacher's ids, which the first round has set aside.
struct ListedJob {
  static constexpr const char* label = "kloss::listed";
  static constexpr bool chainable = true;
  static constexpr int teams_per_multiprocessor = 8;

  Block block;
  /// If given, the logits have been gathered, and the job completes these rows' first round. If
  /// null, a single read follows: the job gathers the logits, and fills ChosenColumns::listed.
  PackedStatistics* statistics;

  TeamGrid teams() const { return teams_for_ids(block.rows, block.chosen.count); }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const std::int64_t row = team.league_rank();
    const RowTask& task = block.tasks[row];
    if (task.skipped()) return;
    LossSpec spec = spec_of_row(block.spec, task.temperatures);
    remove_teacher(spec);
    const ChosenColumns& chosen = block.chosen;
    ListedColumns listed{reduce_chosen(team, spec, block, row, {0, chosen.count}, [&](int entry) {
      if (statistics == nullptr) block.gather_chosen(row, entry);
    })};
    if (team.team_rank() != 0) return;

    const int own_label = task.label.column;
    listed.has_label = spec.labels && chosen.from(task, own_label).column == own_label;
    if (statistics == nullptr) {
      chosen.listed[row] = listed;
    } else {
      statistics[row].store(spec, whole_row(spec, statistics[row].load(spec), own_label, &listed));
    }
  }
};

}  // namespace kloss::detail
