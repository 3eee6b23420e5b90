#pragma once

#include "chosen/chosen_call.hpp"

namespace kloss::detail {

/// Reduces the student's logits at a top-k teacher's ids, which the first round has set aside.
struct ListedJob {
  static constexpr const char* label = "kloss::listed";
  static constexpr bool chainable = true;
  static constexpr int teams_per_multiprocessor = 8;

  /// Joins the threads' sums, which are all relative to the same maximum.
  struct Addition {
    const LossSpec& spec;

    KLOSS_INLINE Statistics<double> identity() const { return {}; }
    KLOSS_INLINE void join(Statistics<double>& into, const Statistics<double>& part) const {
      join_fields(spec, Fields::sums, into, part);
    }
  };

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
    const int* const columns = chosen.of(task);
    const float* const logits = chosen.logits + row * chosen.count;
    const int own_label = task.label.column;
    const auto counts = [&](int entry) {
      return columns[entry] != no_column && columns[entry] != own_label;
    };

    ListedColumns listed{empty_statistics<float>(spec)};
    listed.statistics.student_max =
        team.greatest(chosen.count, spec.student.floor, [&](int entry, float& max) {
          if (statistics == nullptr) block.gather_chosen(row, entry);
          if (counts(entry)) max = Greatest{}(max, logits[entry]);
        });
    const Accumulator accumulator(spec, Fields::first_round, listed.statistics);
    const Statistics<double> sums =
        team.reduce(chosen.count, Addition{spec}, [&](int entry, Statistics<double>& part) {
          if (counts(entry))
            accumulator.add(Chunk<Single>{logits[entry], 0, columns[entry], 0, 1}, part);
        });
    if (team.team_rank() != 0) return;

    copy_fields(spec, Fields::sums, listed.statistics, sums);
    listed.has_label = spec.labels && chosen.from(task, own_label).column == own_label;
    if (statistics == nullptr) {
      chosen.listed[row] = listed;
    } else {
      statistics[row].store(spec, whole_row(spec, statistics[row].load(spec), own_label, &listed));
    }
  }
};

}  // namespace kloss::detail
