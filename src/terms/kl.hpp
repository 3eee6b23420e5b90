// The divergences that need one round: -sum p log q, KL(p, q) and KL(q, p).
//
// Each is the mean of a gap between two depths, plus the logarithms of the normalisers. The gap is
// taken column by column: near p = q, the difference of two separate sums would be all rounding.
#pragma once

#include "terms/chunk.hpp"

namespace kloss::detail {

class KlTerm {
 public:
  /// Sets the plan's gap for its divergence.
  static void prepare(Plan& plan) {
    plan.gap_bits = std::fmax(plan.soft_bits, plan.teacher.bits);
    const float sign = reverse(plan) ? 1 : -1;
    plan.student_gap = sign * plan.soft_bits / plan.gap_bits;
    if (plan.divergence != Divergence::cross_entropy) {
      plan.teacher_gap = -sign * plan.teacher.bits / plan.gap_bits;
    }
  }

  template <class Lanes, class Sum>
  static KLOSS_INLINE void add(const Plan& plan, const Measured<Lanes>& measured,
                               const Lanes& teacher_exp, Statistics<Sum>& sums) {
    if (!plan.has_gap()) return;
    if (reverse(plan)) {
      sums.gap_sum += (measured.soft_exp * gap(plan, measured)).fold();
    } else {
      sums.gap_sum += (teacher_exp * gap(plan, measured)).fold();
    }
  }

  template <class Sum>
  static KLOSS_INLINE void rebase(const Plan& plan, const Shift<Sum>& shift,
                                  Statistics<Sum>& sums) {
    if (!plan.has_gap()) return;
    const Sum step = plan.student_gap * shift.student + plan.teacher_gap * shift.teacher;
    sums.gap_sum = reverse(plan) ? shift.soft_exp * (sums.gap_sum + soft_sum(plan, sums) * step)
                                 : shift.teacher_exp * (sums.gap_sum + sums.teacher_sum * step);
  }

  static KLOSS_INLINE void finish(const Plan& plan, const Statistics<float>& row,
                                  Terms<double>& values) {
    if (!plan.has_gap()) return;
    const double student = checked(soft_sum(plan, row));
    const double teacher = checked(row.teacher_sum);
    // NaN comes from an infinite gap whose probability, though positive, underflowed.
    const double gaps = ln2 * plan.gap_bits * (row.gap_sum == row.gap_sum ? row.gap_sum : infinity);
    if (reverse(plan)) {
      values.divergence = not_negative(gaps / student + log(teacher / student));
    } else {
      const double ratio = plan.divergence == Divergence::forward_kl ? student / teacher : student;
      values.divergence = not_negative(gaps / teacher + log(ratio));
    }
  }

  /// The gradient is q - p, or q (log q - log p - KL) in reverse, where the normalisers cancel.
  KLOSS_INLINE KlTerm(const Plan& plan, const Statistics<float>& row, float factor) {
    if (!plan.has_gap() || factor == 0) return;
    student_factor_ = factor * inverse(soft_sum(plan, row));
    teacher_factor_ = factor * inverse(row.teacher_sum);
    if (reverse(plan)) {
      mean_gap_ = row.gap_sum * inverse(soft_sum(plan, row));
      student_factor_ *= static_cast<float>(ln2) * plan.gap_bits;
      if (!(mean_gap_ < infinity && row.teacher_sum > 0)) student_factor_ = not_a_number;
    }
  }

  template <class Lanes>
  KLOSS_INLINE void add_gradient(const Plan& plan, const Measured<Lanes>& measured,
                                 Lanes& gradient) const {
    if (!plan.has_gap() || student_factor_ == 0) return;
    const Lanes student = measured.soft_exp * student_factor_;
    if (reverse(plan)) {
      gradient = gradient + student * (gap(plan, measured) - mean_gap_);
    } else {
      gradient = gradient + student - teacher_exp(plan, measured) * teacher_factor_;
    }
  }

  /// In reverse, one column's share of the mean gap exceeds that mean by the entropy at most.
  KLOSS_INLINE float bound(const Plan& plan, const Statistics<float>& row) const {
    if (!reverse(plan)) return fabsf(student_factor_) + fabsf(teacher_factor_);
    const float most_entropy = 30 / plan.gap_bits;
    return fabsf(student_factor_) * soft_sum(plan, row) * (2 * fabsf(mean_gap_) + most_entropy);
  }

 private:
  static KLOSS_INLINE bool reverse(const Plan& plan) {
    return plan.divergence == Divergence::reverse_kl;
  }

  /// Finite wherever the averaging model's probability is 0, so that 0 log 0 is 0.
  template <class Lanes>
  static KLOSS_INLINE Lanes gap(const Plan& plan, const Measured<Lanes>& measured) {
    return at_least(measured.depth * plan.student_gap + measured.teacher_depth * plan.teacher_gap,
                    bottom);
  }

  float student_factor_ = 0;
  float teacher_factor_ = 0;
  float mean_gap_ = 0;
};

}  // namespace kloss::detail
