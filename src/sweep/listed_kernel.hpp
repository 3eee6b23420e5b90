#pragma once

#include "lanes/reducer.hpp"
#include "lanes/small_teams.hpp"
#include "sweep/patch_kernels.hpp"

namespace kloss::detail {

/// One team for each row.
struct ListedKernel {
  /// Joins the threads' sums, which all have the same maximum.
  struct Addition {
    const LossSpec& spec;

    KLOSS_INLINE Statistics<double> identity() const { return {}; }
    KLOSS_INLINE void join(Statistics<double>& into, const Statistics<double>& part) const {
      join_fields(spec, Fields::sums, into, part);
    }
  };

  ListedJob job;

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const std::int64_t row = team.league_rank();
    const RowTask& task = job.block.tasks[row];
    if (task.skipped()) return;
    LossSpec spec = spec_of_row(job.block.spec, task.temperatures);
    remove_teacher(spec);
    const ChosenColumns& chosen = job.block.chosen;
    const int* const columns = chosen.of(task);
    const float* const logits = chosen.logits + row * chosen.count;
    const int label = task.label.column;
    const auto counts = [&](int entry) {
      return columns[entry] != no_column && columns[entry] != label;
    };

    ListedColumns listed{empty_statistics<float>(spec)};
    float& max = listed.statistics.student_max;
    const auto raise = [&](int entry, float& so_far) {
      if (job.statistics == nullptr) pick_logit(job.block, row, entry);
      if (counts(entry)) so_far = Greatest{}(so_far, logits[entry]);
    };
    reduce_in_team(team, chosen.count, raise, Kokkos::Max<float>(max));
    max = Greatest{}(max, spec.student.floor);

    const Accumulator accumulator(spec, Fields::first_round, listed.statistics);
    Statistics<double> sums;
    const auto add = [&](int entry, Statistics<double>& part) {
      if (counts(entry))
        accumulator.add(Chunk<Single>{logits[entry], 0, columns[entry], 0, 1}, part);
    };
    reduce_in_team(team, chosen.count, add, Reducer(sums, Addition{spec}));
    if (team.team_rank() != 0) return;

    copy_fields(spec, Fields::sums, listed.statistics, sums);
    listed.has_label = spec.labels && chosen.from(task, label).column == label;
    if (job.statistics == nullptr) {
      chosen.listed[row] = listed;
    } else {
      PackedStatistics& stored = job.statistics[row];
      stored.store(spec, whole_row(spec, stored.load(spec), label, &listed));
    }
  }
};

}  // namespace kloss::detail
