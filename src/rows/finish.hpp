// The last kernel of a call. It turns each row's statistics into the outputs, and sums over rows.
#pragma once

#include "rows/row_memory.hpp"

namespace kloss::detail {

struct FinishJob {
  static constexpr const char* label = "kloss::finish";
  static constexpr bool chainable = true;

  struct Sums {
    Terms<double> terms;
    double function_loss = 0;
    int bad_rows = 0;

    static KLOSS_INLINE Sums identity() { return {}; }
    static KLOSS_INLINE void join(Sums& into, const Sums& part) {
      for_each_term([](double& sum, double more) { sum += more; }, into.terms, part.terms);
      into.function_loss += part.function_loss;
      into.bad_rows += part.bad_rows;
    }
  };

  LossSpec spec;
  Vector row_loss;
  Vector loss;
  Terms<Vector> rows;
  Terms<Vector> reduced;
  Vector argmax;
  Vector count;
  Vector mean_logit;
  Vector log_sum_squares;
  std::int64_t vocab_size;
  RowMemory memory;
  bool divergence_in_tasks = false;  ///< and not in the statistics, which are the student's alone

  TeamGrid teams() const { return RowMemory::teams(memory.rows); }

  /// In a single read's chain, the outputs need not wait for the last of the gradient: this kernel
  /// polls each row's statistics, and needs nothing else from the previous kernel.
  bool polls_statistics = false;
  KLOSS_INLINE bool overlaps_previous() const { return polls_statistics; }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    Sums sums;
    const auto add = [&](std::int64_t row, Sums& part) { finish_row(row, part); };
    if (!memory.sum_over_rows(team, sums, add)) return;

    const Denominators& denominators = memory.state->denominators;
    const bool bad = sums.bad_rows > 0;
    for_each_term(
        [&](double& sum, double inverse, const Vector& output) {
          sum = bad ? not_a_number : weighted(inverse, sum);
          output.set_float(0, sum);
        },
        sums.terms, denominators.inverse, reduced);
    const double function_loss = weighted(denominators.per_row(), sums.function_loss);
    loss.set_float(0, bad ? not_a_number : objective(sums.terms) + function_loss);
    count.set_integer(0, denominators.count);
  }

  KLOSS_INLINE void finish_row(std::int64_t row, Sums& sums) const {
    const RowTask& task = memory.tasks[row];
    Terms<double> values;
    double own_loss = task.value_if_skipped();
    int likeliest = -1;
    Moments moments{own_loss, own_loss};
    if (task.label.column == bad_row) {
      for_each_term([](double& value) { value = not_a_number; }, values);
      ++sums.bad_rows;
    } else if (!task.skipped()) {
      const LossSpec own = task.own_spec(spec, vocab_size);
      const Statistics<float> statistics = memory.statistics[row].await(spec);
      const Row finished(own, task.label, statistics);
      values = finished.values();
      if (divergence_in_tasks) values.divergence = task.chosen.divergence;
      if (spec.moments) moments = Moments::of(own, statistics, task.classes(vocab_size));
      if (spec.argmax) likeliest = finished.argmax();
      own_loss = task.weight * (objective(values) + task.function_loss);
      for_each_term([&](double& sum, double value) { sum += task.weight * value; }, sums.terms,
                    values);
      sums.function_loss += weighted<double>(task.function_loss, task.weight);
    }
    for_each_term([&](const Vector& output, double value) { output.set_float(task.number, value); },
                  rows, values);
    row_loss.set_float(task.number, own_loss);
    argmax.set_integer(task.number, likeliest);
    mean_logit.set_float(task.number, moments.mean_logit);
    log_sum_squares.set_float(task.number, moments.log_sum_squares);
  }

  KLOSS_INLINE double objective(const Terms<double>& values) const {
    double total = 0;
    for_each_term([&](float weight, double value) { total += weighted<double>(weight, value); },
                  spec.weights, values);
    return total;
  }
};

}  // namespace kloss::detail
