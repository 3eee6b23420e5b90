// The three steps of every loss, over all terms: statistics, finish, gradient. Schedules call
// nothing else in this folder.
#pragma once

#include "terms/entropy.hpp"
#include "terms/jsd.hpp"
#include "terms/kl.hpp"
#include "terms/labels.hpp"
#include "terms/normaliser.hpp"

namespace kloss::detail {

/// Measures chunks from one pair of peaks.
class Gauges {
 public:
  template <class Sum>
  KLOSS_INLINE Gauges(const Plan& plan, const Statistics<Sum>& peaks)
      : plan_(plan),
        student_(plan.student, peaks.student_peak),
        teacher_(plan.teacher, peaks.teacher_peak) {}

  template <class Lanes>
  KLOSS_INLINE Measured<Lanes> measure(const Chunk<Lanes>& chunk) const {
    const Point<Lanes> student = student_.measure(chunk.student);
    Measured<Lanes> result;
    result.depth = columns_only(plan_.student, chunk, student.depth);
    result.slope = student.slope;
    result.exp = exp2(result.depth * plan_.student.bits);
    result.soft_exp = result.exp;
    if (plan_.softened) result.soft_exp = exp2(result.depth * plan_.soft_bits);
    result.teacher_depth = 0;
    if (plan_.has_teacher()) {
      result.teacher_depth =
          columns_only(plan_.teacher, chunk, teacher_.measure(chunk.teacher).depth);
    }
    return result;
  }

  /// How the statistics `part` change when they are measured from these peaks instead.
  template <class Sum>
  KLOSS_INLINE Shift<Sum> shift(const Statistics<Sum>& part) const {
    Shift<Sum> shift{};
    shift.student = student_.depth(part.student_peak);
    shift.exp = power(shift.student * plan_.student.bits);
    shift.soft_exp = plan_.softened ? power(shift.student * plan_.soft_bits) : shift.exp;
    if (plan_.has_teacher()) {
      shift.teacher = teacher_.depth(part.teacher_peak);
      shift.teacher_exp = power(shift.teacher * plan_.teacher.bits);
    }
    return shift;
  }

 private:
  /// Only a linear curve takes the -inf of an unused lane to -inf by itself.
  template <class Lanes>
  static KLOSS_INLINE Lanes columns_only(const Mapping& mapping, const Chunk<Lanes>& chunk,
                                         const Lanes& depth) {
    if (mapping.curve == Curve::linear || chunk.whole()) return depth;
    return chunk.keep(depth, -infinity);
  }

  static KLOSS_INLINE float power(float x) { return Math<float>::exp2(x); }
  static KLOSS_INLINE double power(double x) { return ::exp2(x); }

  const Plan& plan_;
  Gauge student_;
  Gauge teacher_;
};

/// Adds chunks to the sums of one round. In the `softmax` round `known` holds peaks at least as
/// high as the chunks'; in the `mixture` round, the whole row's first round. The label's logit is
/// one element, so the schedule reads it itself.
class Tally {
 public:
  KLOSS_INLINE Tally(const Plan& plan, Fields round, const Statistics<float>& known)
      : plan_(plan),
        gauges_(plan, known),
        jsd_(plan, known),
        round_(round),
        peak_(known.student_peak) {}

  /// One thread's chunks must come in rising order.
  template <class Lanes, class Sum>
  KLOSS_INLINE void add(const Chunk<Lanes>& chunk, Statistics<Sum>& sums) const {
    const Measured<Lanes> measured = gauges_.measure(chunk);
    if (round_ == Fields::mixture) {
      jsd_.add(plan_, measured, sums);
      return;
    }
    sums.student_sum += measured.exp.fold();
    if (plan_.softened) sums.soft_sum += measured.soft_exp.fold();
    if (plan_.has_teacher()) {
      const Lanes teacher = teacher_exp(plan_, measured);
      sums.teacher_sum += teacher.fold();
      KlTerm::add(plan_, measured, teacher, sums);
    }
    LabelTerms::add(plan_, chunk, measured, sums);
    EntropyTerm::add(plan_, measured, sums);
    if (plan_.argmax && sums.argmax == no_column) {
      const float lane =
          -if_equal(chunk.student, peak_, 0 - Lanes::lane_numbers(), -infinity).greatest();
      if (lane < infinity) sums.argmax = chunk.column + static_cast<int>(lane);
    }
  }

 private:
  const Plan& plan_;
  Gauges gauges_;
  JsdTerm jsd_;
  Fields round_;
  float peak_;
};

/// Measures `part` from the peaks of `whole`, which are no lower. Parts with the same peaks merge
/// field by field.
template <class Sum, class Other>
KLOSS_INLINE void rebase(const Plan& plan, const Statistics<Other>& whole, Statistics<Sum>& part) {
  const Shift<Sum> shift = Gauges(plan, whole).shift(part);
  LabelTerms::rebase(plan, shift, part);
  EntropyTerm::rebase(plan, shift, part);
  KlTerm::rebase(plan, shift, part);
  part.student_sum *= shift.exp;
  part.soft_sum *= shift.soft_exp;
  part.teacher_sum *= shift.teacher_exp;
  if (part.student_peak < whole.student_peak) part.argmax = no_column;
  part.student_peak = whole.student_peak;
  part.teacher_peak = whole.teacher_peak;
}

template <class Sum, class Other>
KLOSS_INLINE void join_fields(const Plan& plan, Fields fields, Statistics<Sum>& into,
                              const Statistics<Other>& part) {
  for_each_field(
      plan, fields,
      [](auto join, auto& a, const auto& b) KLOSS_LAMBDA_INLINE {
        a = join(a, static_cast<std::remove_reference_t<decltype(a)>>(b));
      },
      into, part);
}

/// Adds the next part of a row to those before it. In double, a chain of any length is accurate.
KLOSS_INLINE void merge(const Plan& plan, Fields round, Statistics<double>& into,
                        Statistics<float> part) {
  if (round == Fields::softmax) {
    Statistics<float> peaks = part;
    join_fields(plan, Fields::peaks, peaks, into);
    const auto raise = [&](auto& statistics) KLOSS_LAMBDA_INLINE {
      if (statistics.student_peak < peaks.student_peak ||
          (plan.has_teacher() && statistics.teacher_peak < peaks.teacher_peak)) {
        rebase(plan, peaks, statistics);
      }
    };
    raise(into);
    raise(part);
  }
  join_fields(plan, round, into, part);
}

/// Each term's value for a whole row.
KLOSS_INLINE Terms<double> finish(const Plan& plan, const Label& label,
                                  const Statistics<float>& row) {
  Terms<double> values;
  NormaliserTerms::finish(plan, row, values);
  LabelTerms::finish(plan, label, row, values);
  EntropyTerm::finish(plan, row, values);
  KlTerm::finish(plan, row, values);
  JsdTerm::finish(plan, row, values);
  return values;
}

/// The gradient, with respect to x, of one row's terms times their `factors`.
class RowGradient {
 public:
  KLOSS_INLINE RowGradient(const Plan& plan, const Label& label, const Statistics<float>& row,
                           const Terms<float>& factors)
      : RowGradient(plan, label, row, with_gain(plan, factors), plan.softening) {}

  /// Lanes that are not columns hold anything.
  template <class Lanes>
  KLOSS_INLINE Lanes at(const Chunk<Lanes>& chunk) const {
    const Measured<Lanes> measured = gauges_.measure(chunk);
    Lanes gradient = measured.exp * exp_factor_;
    labels_.add_gradient(plan_, chunk, gradient);
    entropy_.add_gradient(plan_, measured, gradient);
    kl_.add_gradient(plan_, measured, gradient);
    jsd_.add_gradient(plan_, measured, gradient);
    if (plan_.student.curve == Curve::capped) gradient = gradient * measured.slope;
    return gradient;
  }

  /// No element of the gradient is larger.
  KLOSS_INLINE float bound(const Statistics<float>& row) const {
    return fabsf(exp_factor_) + labels_.bound(plan_, row) + entropy_.bound(plan_) +
           kl_.bound(plan_, row) + jsd_.bound(plan_, row);
  }

 private:
  KLOSS_INLINE RowGradient(const Plan& plan, const Label& label, const Statistics<float>& row,
                           const Terms<float>& factors, float softening)
      : plan_(plan),
        gauges_(plan, row),
        labels_(plan, label, factors),
        entropy_(plan, row, factors.entropy),
        kl_(plan, row, factors.divergence * softening),
        jsd_(plan, row, factors.divergence * softening),
        exp_factor_((labels_.probability_factor(plan, row) +
                     NormaliserTerms::probability_factor(plan, row, factors)) *
                    inverse(row.student_sum)) {}

  static KLOSS_INLINE Terms<float> with_gain(const Plan& plan, Terms<float> factors) {
    const auto gain = static_cast<float>(plan.student.gain);
    for_each_term([&](float& factor) KLOSS_LAMBDA_INLINE { factor *= gain; }, factors);
    return factors;
  }

  const Plan& plan_;
  Gauges gauges_;
  LabelTerms labels_;
  EntropyTerm entropy_;
  KlTerm kl_;
  JsdTerm jsd_;
  float exp_factor_;
};

}  // namespace kloss::detail
