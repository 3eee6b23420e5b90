// The kernels before and after a sweep.
#pragma once

#include "lanes/team.hpp"
#include "lanes/wide.hpp"
#include "sweep/row_jobs.hpp"
#include "terms/objective.hpp"

namespace kloss::detail {

/// Calls `add(row, sums)` for the team's rows. The last team to finish adds up all teams' sums, in
/// team order, and one of its threads gets true with the total. `fields` lists the sums in use.
template <class Space, class Add, class Fields>
KLOSS_INLINE bool sum_over_rows(Team<Space>& team, const RowMemory& memory, RowSums& sums, Add add,
                                Fields fields) {
  const auto fold = [&] { team.fold([&](auto combine) { fields(combine, sums); }); };
  const std::int64_t first = std::int64_t{team.number()} * rows_per_team;
  const std::int64_t last = Least{}(first + rows_per_team, memory.rows);
  for (std::int64_t row = first + team.rank(); row < last; row += team.size()) add(row);
  fold();
  if (team.count() == 1) return team.rank() == 0;

  if (team.rank() == 0) memory.team_sums[team.number()] = sums;
  Kokkos::memory_fence();
  if (static_cast<int>(team.draw(&memory.state->arrivals)) + 1 != team.count()) return false;
  Kokkos::memory_fence();
  sums = {};
  for (int other = team.rank(); other < team.count(); other += team.size()) {
    fields([](auto join, auto& a, const auto& b) { a = join(a, b); }, sums,
           memory.team_sums[other]);
  }
  fold();
  if (team.rank() == 0) memory.state->arrivals = 0;
  return team.rank() == 0;
}

template <class Space>
struct PrepareKernel {
  PrepareJob job;
  RowMemory memory;

  KLOSS_INLINE void operator()(const typename Team<Space>::Member& member) const {
    Team<Space> team(member);
    for (std::int64_t i = team.number() * team.size() + team.rank(); i < job.mailbox.count;
         i += team.count() * team.size()) {
      job.mailbox.words[i] = blank_word;
    }
    RowSums sums;
    const auto fields = [](auto visit, auto&... each) {
      visit(Plus{}, each.count...);
      visit(Plus{}, each.class_weight...);
      visit(Least{}, each.first_bad_row...);
    };
    const auto add = [&](std::int64_t row) { memory.tasks[row] = read(row, sums); };
    if (!sum_over_rows(team, memory, sums, add, fields)) return;

    SharedState& state = *memory.state;
    state.denominators = denominators(sums);
    const int row = sums.first_bad_row;
    const BadLabel bad = row == no_column
                             ? BadLabel{}
                             : BadLabel{true, row, job.labels.integer(row), job.vocab_size};
    state.latest_bad_label = bad;
    if (!job.ranks_report && !state.bad_label.found) state.bad_label = bad;
  }

  KLOSS_INLINE RowTask read(std::int64_t row, RowSums& sums) const {
    RowTask task{{no_column, 1},
                 static_cast<float>(job.row_weights.at(row)),
                 static_cast<float>(job.upstream.at(row)),
                 {}};
    for_each_term(
        [&](float& value, const Vector& given) { value = given ? given.as<float>(row) : 0; },
        task.own_upstream, job.own_upstream);

    const std::int64_t label = job.labels ? job.labels.integer(row) : 0;
    if ((job.labels && label == job.ignore_index) || (job.mask && job.mask.integer(row) == 0)) {
      task.label.column = dropped_row;
      return task;
    }
    if (label < 0 || label >= job.vocab_size) {
      task.label.column = bad_row;
      sums.first_bad_row = Least{}(sums.first_bad_row, static_cast<int>(row));
    } else if (job.labels) {
      task.label = {static_cast<int>(label), job.class_weights ? job.class_weights[label] : 1};
    }
    sums.count += 1;
    sums.class_weight += task.label.class_weight;
    return task;
  }

  KLOSS_INLINE Denominators denominators(const RowSums& sums) const {
    const double of_rows = job.mean ? sums.count : job.divisor.at(0);
    const double of_labels = job.mean ? sums.class_weight : of_rows;
    Denominators result{.gradient_scale = 1};
    result.empty =
        sums.count == 0 || of_rows == 0 || (of_labels == 0 && job.weights.cross_entropy != 0);
    result.silent = result.empty && !job.has_own_upstream;
    if (result.empty) return result;
    result.count = static_cast<std::int64_t>(sums.count);
    for_each_term([&](double& inverse) { inverse = 1 / of_rows; }, result.inverse);
    result.inverse.cross_entropy = of_labels == 0 ? 0 : 1 / of_labels;
    for_each_term(
        [](float& factor, double inverse, float weight) {
          factor = static_cast<float>(weighted<double>(weight, inverse));
        },
        result.factor, result.inverse, job.weights);
    return result;
  }
};

template <class Space>
struct FinishKernel {
  FinishJob job;
  RowMemory memory;

  KLOSS_INLINE void operator()(const typename Team<Space>::Member& member) const {
    Team<Space> team(member);
    RowSums sums;
    const auto fields = [](auto visit, auto&... each) {
      for_each_term([&](auto&... term) { visit(Plus{}, term...); }, each.terms...);
      visit(Least{}, each.first_bad_row...);
    };
    const auto add = [&](std::int64_t row) { finish_row(row, sums); };
    if (!sum_over_rows(team, memory, sums, add, fields)) return;

    const Denominators& denominators = memory.state->denominators;
    const bool bad = sums.first_bad_row != no_column;
    for_each_term(
        [&](double& sum, double inverse, const Vector& output) {
          sum = bad ? not_a_number : weighted(inverse, sum);
          output.set_float(0, sum);
        },
        sums.terms, denominators.inverse, job.reduced);
    job.loss.set_float(0, bad ? not_a_number : objective(sums.terms));
    job.count.set_integer(0, denominators.count);
  }

  KLOSS_INLINE void finish_row(std::int64_t row, RowSums& sums) const {
    const RowTask& task = memory.tasks[row];
    Terms<double> values;
    double loss = 0;
    int argmax = -1;
    if (task.label.column == bad_row) {
      for_each_term([](double& value) { value = not_a_number; }, values);
      loss = not_a_number;
      sums.first_bad_row = static_cast<int>(row);
    } else if (!task.skipped()) {
      const Statistics<float>& statistics = memory.statistics[row];
      values = finish(job.plan, task.label, statistics);
      loss = task.weight * objective(values);
      for_each_term([&](double& sum, double value) { sum += task.weight * value; }, sums.terms,
                    values);
      // A row without a number has no peak.
      if (job.plan.argmax) argmax = statistics.argmax == no_column ? 0 : statistics.argmax;
    }
    for_each_term([&](const Vector& output, double value) { output.set_float(row, value); },
                  job.rows, values);
    job.row_loss.set_float(row, loss);
    job.argmax.set_integer(row, argmax);
  }

  KLOSS_INLINE double objective(const Terms<double>& values) const {
    double total = 0;
    for_each_term([&](float weight, double value) { total += weighted<double>(weight, value); },
                  job.plan.weights, values);
    return total;
  }
};

}  // namespace kloss::detail
