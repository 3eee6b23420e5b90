// Merging the parts of each row: its slices, its blocks of columns, and its ranks.
#pragma once

#include "sweep/merge_jobs.hpp"
#include "terms/row.hpp"

namespace kloss::detail {

/// Adds one row's parts to `total`, in order. Returns false if one of them marks a bad label.
template <class Sum>
KLOSS_INLINE bool merge_parts(const Parts& parts, const RowTask* tasks, std::int64_t row,
                              Statistics<Sum>& total) {
  const LossSpec spec = spec_of_row(parts.spec, tasks[row].temperatures);
  const std::uint32_t* first = parts.words + row * word_count(parts.spec, parts.round);
  bool good = true;
  for (int index = 0; index < parts.count; ++index) {
    Statistics<float> part;
    decode(parts.spec, parts.round, first + index * parts.stride, part);
    good &= part.student_max <= infinity;
    Merge<Sum>{spec, parts.round}.join(total, part);
  }
  return good;
}

/// Stores a round of all of a row's columns. With a tail, a ListedJob completes the first round.
KLOSS_INLINE void store_round(const Parts& parts, const RowTask& task,
                              const Statistics<double>& total, PackedStatistics& row) {
  const bool is_first = parts.round == Fields::first_round;
  Statistics<float> statistics;
  if (is_first) {
    row = {};
  } else {
    statistics = row.load(parts.spec);
  }
  copy_fields(parts.spec, parts.round, statistics, total);
  if (is_first && parts.spec.labels && !parts.spec.sums_tail && !task.skipped())
    statistics =
        with_label(spec_of_row(parts.spec, task.temperatures), statistics, task.label.column);
  row.store(parts.spec, statistics);
}

/// Launched for at least one row, since a message without rows still has its header.
struct MergeKernel {
  MergeJob job;

  KLOSS_INLINE void operator()(std::int64_t row) const {
    if (row == 0 && job.message != nullptr) *job.message = job.memory.state->latest;
    if (row == job.memory.rows) return;
    const LossSpec& spec = job.parts.spec;
    const Fields round = job.parts.round;
    Statistics<double> total = job.place.first ? empty_statistics<double>(spec) : job.carry[row];
    merge_parts(job.parts, job.memory.tasks, row, total);
    if (!job.place.last) {
      job.carry[row] = total;
    } else if (job.message == nullptr) {
      store_round(job.parts, job.memory.tasks[row], total, job.memory.statistics[row]);
    } else {
      Statistics<float> own;
      copy_fields(spec, round, own, total);
      // No maximum is NaN otherwise.
      if (job.memory.tasks[row].label.column == bad_row) own.student_max = not_a_number;
      encode(spec, round, own, Messages::words_of(job.message) + row * word_count(spec, round));
    }
  }
};

/// Adjacent indices are adjacent rows, whose words are adjacent too.
struct FoldKernel {
  /// So short a chain is accurate in float32, whose exponential a GPU has in hardware.
  static constexpr int most_float_joins = 64;

  FoldJob job;

  KLOSS_INLINE void operator()(std::int64_t index) const {
    const std::int64_t row = index % job.rows;
    const auto first = static_cast<int>(index / job.rows) * job.group;
    Parts parts = job.parts;
    parts.words += first * parts.stride;
    parts.count = Least{}(job.group, parts.count - first);
    if (job.group <= most_float_joins) return fold<float>(parts, row, index);
    fold<double>(parts, row, index);
  }

  template <class Sum>
  KLOSS_INLINE void fold(const Parts& parts, std::int64_t row, std::int64_t index) const {
    Statistics<Sum> total = empty_statistics<Sum>(parts.spec);
    merge_parts(parts, job.tasks, row, total);
    Statistics<float> folded;
    copy_fields(parts.spec, parts.round, folded, total);
    encode(parts.spec, parts.round, folded,
           job.words + index * word_count(parts.spec, parts.round));
  }
};

struct CollectKernel {
  CollectJob job;

  KLOSS_INLINE void operator()(std::int64_t row) const {
    const DataError error = job.messages.first_error();
    if (row == 0) error.report_to(job.memory.report);
    if (row == job.memory.rows) return;
    RowTask& task = job.memory.tasks[row];
    Statistics<double> total = empty_statistics<double>(job.parts.spec);
    const bool disagree = error.found && error.cause >= DataError::of_other_options;
    if (!merge_parts(job.parts, job.memory.tasks, row, total) || disagree)
      task.label.column = bad_row;
    store_round(job.parts, task, total, job.memory.statistics[row]);
  }
};

}  // namespace kloss::detail
