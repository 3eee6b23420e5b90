// The kernels before and after a sweep.
#pragma once

#include "lanes/reducer.hpp"
#include "lanes/small_teams.hpp"
#include "sweep/class_weight_scale.hpp"
#include "sweep/row_jobs.hpp"
#include "terms/row.hpp"

namespace kloss::detail {

/// Reduces `add(row, sums)` over the team's rows. The last team to finish then reduces all teams'
/// sums, and one of its threads gets true with the total. The order of the additions is fixed.
template <class Team, class Sums, class Add>
KLOSS_INLINE bool sum_over_rows(const Team& team, const RowMemory& memory, Sums& sums, Add add) {
  const auto sums_of_team = [&](int number) {
    return reinterpret_cast<Sums*>(memory.team_sums + number);
  };
  const std::int64_t first = std::int64_t{team.league_rank()} * rows_per_team;
  const auto rows = static_cast<int>(Least{}(std::int64_t{rows_per_team}, memory.rows - first));
  const bool leads = team.team_rank() == 0;
  // Both reductions are one piece of code: in so short a kernel, fetching it is what takes time.
  KLOSS_DO_NOT_UNROLL
  for (bool of_teams = false;; of_teams = true) {
    const auto body = [&](int i, Sums& part) {
      of_teams ? Sums::join(part, *sums_of_team(i)) : add(first + i, part);
    };
    reduce_in_team(team, of_teams ? team.league_size() : rows, body, Reducer(sums, Sums{}));
    if (of_teams || team.league_size() == 1) break;

    unsigned arrived = 0;
    if (leads) {
      *sums_of_team(team.league_rank()) = sums;
      Kokkos::memory_fence();
      arrived = Kokkos::atomic_fetch_add(&memory.state->arrivals, 1U) + 1;
    }
    team.team_broadcast(arrived, 0);
    if (static_cast<int>(arrived) != team.league_size()) return false;
    Kokkos::memory_fence();
  }
  if (leads) memory.state->arrivals = 0;
  return leads;
}

struct PrepareKernel {
  PrepareJob job;
  RowMemory memory;

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    for (std::int64_t i = team.league_rank() * team.team_size() + team.team_rank();
         i < job.mailbox.count; i += team.league_size() * team.team_size()) {
      job.mailbox.words[i] = blank_word;
    }
    // Saved statistics are in this scale, so with smoothing it depends on the weights alone.
    const float largest_class_weight =
        job.smoothed && job.class_weights ? ClassWeightScale::largest(team, job) : 0;
    RowCounts sums;
    const auto add = [&](std::int64_t row, RowCounts& part) {
      ClassWeightScale::note(largest_class_weight, part.largest_class_weight);
      memory.tasks[row] = read(row, part);
      for (int i = 0; i < job.mailbox.row_words; ++i) memory.statistics[row].words[i] = blank_word;
    };
    if (!sum_over_rows(team, memory, sums, add)) return;

    SharedState& state = *memory.state;
    const float scale = job.class_weights ? ClassWeightScale::of(sums.largest_class_weight) : 1;
    if (scale != 1) ClassWeightScale::apply(scale, memory);
    state.class_weight_scale = scale;
    state.denominators = denominators(sums, scale);
    const int row = sums.first_bad_row;
    const DataError error =
        row == no_column ? DataError{} : error_in(row, label(row), mask(row), temperatures(row));
    if (!job.ranks_report) return error.report_to(memory.report);
    sums.digests.words[Digests::options] = job.options_digest;
    sums.digests.add(Digests::factors, -1, static_cast<float>(job.divisor.at(0)));
    state.latest = {error, sums.digests};
  }

  KLOSS_INLINE double mask(std::int64_t row) const { return job.mask ? job.mask.real(row) : 1; }

  /// Segment numbers may serve as a mask, but neither labels nor weights.
  static KLOSS_INLINE bool is_mask(double value) {
    return value >= 0 && value < infinity && value == floor(value);
  }

  KLOSS_INLINE std::int64_t label(std::int64_t row) const {
    return job.labels ? job.labels.integer(row) : 0;
  }

  KLOSS_INLINE Temperatures temperatures(std::int64_t row) const {
    return {static_cast<float>(job.student_temperatures.at(row)),
            static_cast<float>(job.teacher_temperatures.at(row))};
  }

  KLOSS_INLINE DataError error_in(int row, std::int64_t label, double mask,
                                  const Temperatures& given) const {
    const auto usable = [](float value) { return value >= least_scale && value <= most_scale; };
    if (!is_mask(mask)) return {true, DataError::of_mask, static_cast<float>(mask), row};
    if (!usable(given.student))
      return {true, DataError::of_student_temperature, given.student, row};
    if (!usable(given.teacher))
      return {true, DataError::of_teacher_temperature, given.teacher, row};
    if (job.chosen != nullptr && job.chosen[row].error.found) return job.chosen[row].error;
    return {.found = label < 0 || label >= job.vocab_size,
            .cause = DataError::of_label,
            .row = row,
            .index = label,
            .vocab_size = job.vocab_size};
  }

  /// Only what counts is compared: a dropped row may hold anything.
  KLOSS_INLINE void add_digests(const RowTask& task, Digests& digests) const {
    digests.add(Digests::labels, task.number, task.label.column);
    if (job.chosen != nullptr)
      digests.add(Digests::ids, task.number, job.chosen[task.number].digest);
    std::uint32_t factors = 0;
    const auto add = [&](float value) {
      factors = Digests::mixed(factors + bit_cast<std::uint32_t>(value + 0));
    };
    add(task.weight);
    add(task.upstream);
    add(task.label.class_weight);
    add(task.temperatures.student);
    add(task.temperatures.teacher);
    for_each_term(add, task.own_upstream);
    digests.add(Digests::factors, task.number, factors);
  }

  KLOSS_INLINE RowTask read(std::int64_t row, RowCounts& sums) const {
    RowTask task{{no_column, 1},
                 static_cast<float>(job.row_weights.at(row)),
                 static_cast<float>(job.upstream.at(row)),
                 {},
                 {1, 1},
                 static_cast<int>(row)};
    for_each_term(
        [&](float& value, const Vector& given) { value = given ? given.as<float>(row) : 0; },
        task.own_upstream, job.own_upstream);
    if (job.chosen != nullptr) {
      // Each log-probability is u - L.
      task.own_upstream.log_sum_exp -= job.chosen[row].upstream;
      task.chosen.unchosen = job.chosen[row].unchosen;
    }

    const std::int64_t label = this->label(row);
    const double mask = this->mask(row);
    const bool dropped = mask == 0 || (job.labels && label == job.ignore_index) ||
                         (job.chosen != nullptr && job.chosen[row].lacks_teacher);
    if (dropped && is_mask(mask)) {
      task.label.column = dropped_row;
      return task;
    }
    const Temperatures given = temperatures(row);
    if (error_in(task.number, label, mask, given).found) {
      task.label.column = bad_row;
      sums.first_bad_row = Least{}(sums.first_bad_row, static_cast<int>(row));
    } else {
      task.temperatures = given;
      if (job.labels) task.label.column = static_cast<int>(label);
      if (job.class_weights) {
        task.label.class_weight = job.class_weights[label];
        if (job.mean) ClassWeightScale::note(task.label.class_weight, sums.largest_class_weight);
      }
    }
    if (job.ranks_report) add_digests(task, sums.digests);
    sums.count += 1;
    sums.class_weight += task.label.class_weight;
    return task;
  }

  KLOSS_INLINE Denominators denominators(const RowCounts& sums, float class_weight_scale) const {
    const double of_rows = job.mean ? sums.count : job.divisor.at(0);
    const double of_labels = job.mean ? sums.class_weight : of_rows;
    Denominators result{.gradient_scale = 1};
    result.empty =
        sums.count == 0 || of_rows == 0 || (of_labels == 0 && job.weights.cross_entropy != 0);
    result.no_gradient = result.empty && !job.has_own_upstream;
    if (result.empty) return result;
    result.count = static_cast<std::int64_t>(sums.count);
    for_each_term([&](double& inverse) { inverse = 1 / of_rows; }, result.inverse);
    result.inverse.cross_entropy = of_labels == 0 ? 0 : 1 / of_labels;
    Terms<double> scaled = result.inverse;
    if (class_weight_scale != 1) scaled.cross_entropy /= class_weight_scale;
    for_each_term(
        [](float& factor, double inverse, float weight) {
          factor = static_cast<float>(weighted<double>(weight, inverse));
        },
        result.factor, scaled, job.weights);
    return result;
  }
};

struct MixedRowsKernel {
  MixedRowsJob job;

  KLOSS_INLINE void operator()(std::int64_t /*index*/) const {
    DataError{*job.mixed, DataError::of_mixed_rows}.report_to(job.report);
  }
};

struct FinishKernel {
  FinishJob job;
  RowMemory memory;

  KLOSS_INLINE bool runs_beside() const { return job.beside_gradient; }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    RowSums sums;
    const auto add = [&](std::int64_t row, RowSums& part) { finish_row(row, part); };
    if (!sum_over_rows(team, memory, sums, add)) return;

    const Denominators& denominators = memory.state->denominators;
    const bool bad = sums.bad_rows > 0;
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
    Moments moments{task.value_if_skipped(), task.value_if_skipped()};
    if (task.label.column == bad_row) {
      for_each_term([](double& value) { value = not_a_number; }, values);
      loss = not_a_number;
      ++sums.bad_rows;
    } else if (!task.skipped()) {
      const LossSpec spec = spec_of_row(job.spec, task.temperatures);
      const Statistics<float> statistics = memory.statistics[row].await(job.spec);
      const Row finished(spec, task.label, statistics);
      values = finished.values();
      if (spec.class_weights) values.cross_entropy /= memory.state->class_weight_scale;
      if (spec.has_top_k()) values.divergence = task.chosen.divergence;
      if (spec.moments) moments = Moments::of(spec, statistics, job.vocab_size);
      loss = task.weight * objective(values);
      for_each_term([&](double& sum, double value) { sum += task.weight * value; }, sums.terms,
                    values);
      if (job.spec.argmax) argmax = finished.argmax();
    }
    for_each_term([&](const Vector& output, double value) { output.set_float(row, value); },
                  job.rows, values);
    job.row_loss.set_float(row, loss);
    job.argmax.set_integer(row, argmax);
    job.mean_logit.set_float(row, moments.mean_logit);
    job.log_sum_squares.set_float(row, moments.log_sum_squares);
  }

  KLOSS_INLINE double objective(const Terms<double>& values) const {
    double total = 0;
    for_each_term([&](float weight, double value) { total += weighted<double>(weight, value); },
                  job.spec.weights, values);
    return total;
  }
};

}  // namespace kloss::detail
