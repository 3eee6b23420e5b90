// The terms of L = log(sum exp u) alone: L itself and the z-loss, L^2.
#pragma once

#include "terms/chunk.hpp"

namespace kloss::detail {

struct NormaliserTerms {
  /// L - u(max), which does not change if a constant is added to u.
  static KLOSS_INLINE double log_sum(const Statistics<float>& row) {
    return log(checked(double{row.student_sum}));
  }

  /// L - u(max), which keeps its relative accuracy if the label has nearly all of the probability.
  static KLOSS_INLINE double log_sum_at_label(const Statistics<float>& row) {
    const bool leads = row.label_logit == row.student_max && row.student_sum < 2;
    return leads ? log1p(double{row.off_label_sum}) : log_sum(row);
  }

  static KLOSS_INLINE double log_sum_exp(const LossSpec& spec, const Statistics<float>& row) {
    return spec.student.logit(row.student_max) + log_sum(row);
  }

  /// u - u(max), for one of the row's logits.
  static KLOSS_INLINE double below_max(const LossSpec& spec, const Statistics<float>& row,
                                       float x) {
    return ln2 * spec.student.bits * MaxShift(spec.student, row.student_max).shifted(x);
  }

  /// u - L, for one of the row's logits.
  static KLOSS_INLINE double log_prob(const LossSpec& spec, const Statistics<float>& row, float x) {
    return below_max(spec, row, x) - log_sum(row);
  }

  static KLOSS_INLINE void finish(const LossSpec& spec, const Statistics<float>& row,
                                  Terms<double>& values) {
    values.log_sum_exp = log_sum_exp(spec, row);
    values.z_loss = values.log_sum_exp * values.log_sum_exp;
  }

  /// The gradient is this times q.
  static KLOSS_INLINE float probability_factor(const LossSpec& spec, const Statistics<float>& row,
                                               const Terms<float>& factors) {
    if (factors.z_loss == 0) return factors.log_sum_exp;
    return static_cast<float>(factors.log_sum_exp + 2 * log_sum_exp(spec, row) * factors.z_loss);
  }
};

}  // namespace kloss::detail
