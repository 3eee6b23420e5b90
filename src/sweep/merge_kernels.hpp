// Merging the parts of each row: its slices, its blocks of columns, and its ranks.
#pragma once

#include "sweep/row_jobs.hpp"
#include "terms/objective.hpp"

namespace kloss::detail {

/// Adds one row's parts to `total`, in order. Returns false if one of them marks a bad label.
KLOSS_INLINE bool merge_parts(const Parts& parts, std::int64_t row, Statistics<double>& total) {
  const std::uint32_t* first = parts.words + row * word_count(parts.plan, parts.round);
  bool good = true;
  for (int index = 0; index < parts.count; ++index) {
    Statistics<float> part;
    decode(parts.plan, parts.round, first + index * parts.stride, part);
    good &= part.student_peak <= infinity;
    merge(parts.plan, parts.round, total, part);
  }
  return good;
}

KLOSS_INLINE void store_round(const Parts& parts, const Statistics<double>& total,
                              RowStatistics& row) {
  if (parts.round == Fields::softmax) row = {};
  copy_fields(parts.plan, parts.round, row, total);
}

/// Launched for at least one row, since a message without rows still has its header.
struct MergeKernel {
  MergeJob job;

  KLOSS_INLINE void operator()(std::int64_t row) const {
    if (row == 0 && job.message != nullptr) *job.message = job.memory.state->latest_bad_label;
    if (row == job.memory.rows) return;
    const Plan& plan = job.parts.plan;
    const Fields round = job.parts.round;
    Statistics<double> total = job.place.first ? empty_statistics<double>(plan) : job.carry[row];
    merge_parts(job.parts, row, total);
    if (!job.place.last) {
      job.carry[row] = total;
    } else if (job.message == nullptr) {
      store_round(job.parts, total, job.memory.statistics[row]);
    } else {
      Statistics<float> own;
      copy_fields(plan, round, own, total);
      // No peak is NaN otherwise.
      if (job.memory.tasks[row].label.column == bad_row) own.student_peak = not_a_number;
      encode(plan, round, own, Messages::words_of(job.message) + row * word_count(plan, round));
    }
  }
};

struct CollectKernel {
  CollectJob job;

  KLOSS_INLINE void operator()(std::int64_t row) const {
    BadLabel& reported = job.memory.state->bad_label;
    if (row == 0 && !reported.found) reported = job.messages.first_bad_label();
    if (row == job.memory.rows) return;
    Statistics<double> total = empty_statistics<double>(job.parts.plan);
    if (!merge_parts(job.parts, row, total)) job.memory.tasks[row].label.column = bad_row;
    store_round(job.parts, total, job.memory.statistics[row]);
  }
};

}  // namespace kloss::detail
