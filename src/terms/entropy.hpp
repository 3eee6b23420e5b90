// H = -sum q log q, and dH/du_j = -q_j (log q_j + H).
#pragma once

#include "terms/chunk.hpp"
#include "terms/normaliser.hpp"

namespace kloss::detail {

class EntropyTerm {
 public:
  template <class Lanes, class Sum>
  static KLOSS_INLINE void add(const Plan& plan, const Measured<Lanes>& measured,
                               Statistics<Sum>& sums) {
    if (plan.entropy) sums.entropy_sum += (measured.exp * at_least(measured.depth, bottom)).fold();
  }

  template <class Sum>
  static KLOSS_INLINE void rebase(const Plan& plan, const Shift<Sum>& shift,
                                  Statistics<Sum>& sums) {
    if (!plan.entropy) return;
    sums.entropy_sum = shift.exp * (sums.entropy_sum + sums.student_sum * shift.student);
  }

  static KLOSS_INLINE void finish(const Plan& plan, const Statistics<float>& row,
                                  Terms<double>& values) {
    if (!plan.entropy) return;
    values.entropy = not_negative(NormaliserTerms::log_sum(row) -
                                  ln2 * plan.student.bits * row.entropy_sum / row.student_sum);
  }

  /// log q_j + H is the column's depth less the mean depth: the normaliser cancels.
  KLOSS_INLINE EntropyTerm(const Plan& plan, const Statistics<float>& row, float factor) {
    if (!plan.entropy || factor == 0) return;
    mean_depth_ = row.entropy_sum * inverse(row.student_sum);
    factor_ = -factor * inverse(row.student_sum) * (static_cast<float>(ln2) * plan.student.bits);
  }

  template <class Lanes>
  KLOSS_INLINE void add_gradient(const Plan& plan, const Measured<Lanes>& measured,
                                 Lanes& gradient) const {
    if (!plan.entropy || factor_ == 0) return;
    gradient = gradient + measured.exp * factor_ * (at_least(measured.depth, bottom) - mean_depth_);
  }

  /// An exponential times its own logarithm is below 1.
  KLOSS_INLINE float bound(const Plan& plan) const {
    return fabsf(factor_) * (1 / plan.student.bits - mean_depth_);
  }

 private:
  float mean_depth_ = 0;
  float factor_ = 0;
};

}  // namespace kloss::detail
