// JSD = beta KL(p, m) + (1 - beta) KL(q, m), with m = beta p + (1 - beta) q, and
// dJSD/du_j = (1 - beta) q_j (log(q_j / m_j) - KL(q, m)).
//
// m needs both normalisers, hence a second round. There p, q and m are all multiplied by the
// student's sum: that keeps the logarithms of likely columns small, and so their rounding.
#pragma once

#include "terms/chunk.hpp"

namespace kloss::detail {

class JsdTerm {
 public:
  static KLOSS_INLINE void finish(const Plan& plan, const Statistics<float>& row,
                                  Terms<double>& values) {
    if (!plan.has_mixture()) return;
    const double beta = plan.beta;
    const double excess = beta * row.teacher_excess + (1 - beta) * row.student_excess;
    values.divergence = not_negative(ln2 * excess / normaliser(plan, row));
  }

  /// Without a factor, this serves the second round.
  KLOSS_INLINE JsdTerm(const Plan& plan, const Statistics<float>& row, float factor = 0) {
    if (!plan.has_mixture()) return;
    const float sum = normaliser(plan, row);
    teacher_offset_ = Math<float>::log2_normal(sum * inverse(row.teacher_sum));
    if (factor == 0) return;
    mean_excess_ = row.student_excess * inverse(sum);
    factor_ = factor * (1 - plan.beta) * static_cast<float>(ln2) * inverse(sum);
  }

  template <class Lanes, class Sum>
  KLOSS_INLINE void add(const Plan& plan, const Measured<Lanes>& measured,
                        Statistics<Sum>& sums) const {
    const Mixture<Lanes> mixture = mix(plan, measured);
    sums.student_excess += (measured.soft_exp * (mixture.log_q - mixture.log_m)).fold();
    sums.teacher_excess += (mixture.p * (mixture.log_p - mixture.log_m)).fold();
  }

  template <class Lanes>
  KLOSS_INLINE void add_gradient(const Plan& plan, const Measured<Lanes>& measured,
                                 Lanes& gradient) const {
    if (!plan.has_mixture() || factor_ == 0) return;
    const Mixture<Lanes> mixture = mix(plan, measured);
    gradient =
        gradient + measured.soft_exp * factor_ * (mixture.log_q - mixture.log_m - mean_excess_);
  }

  /// q log2(q / m) lies between -1 and -log2(1 - beta), and so does its sum.
  KLOSS_INLINE float bound(const Plan& plan, const Statistics<float>& row) const {
    if (factor_ == 0) return 0;
    return fabsf(factor_) * soft_sum(plan, row) * (1 - Math<float>::log2(1 - plan.beta));
  }

 private:
  template <class Lanes>
  struct Mixture {
    Lanes p;
    Lanes log_p;
    Lanes log_q;
    Lanes log_m;
  };

  static KLOSS_INLINE float normaliser(const Plan& plan, const Statistics<float>& row) {
    return row.teacher_sum > 0 ? checked(soft_sum(plan, row)) : not_a_number;
  }

  /// The logarithms stay finite where a probability is 0, so that 0 log 0 is 0.
  template <class Lanes>
  KLOSS_INLINE Mixture<Lanes> mix(const Plan& plan, const Measured<Lanes>& measured) const {
    const Lanes log_q = at_least(measured.depth * plan.soft_bits, bottom);
    const Lanes log_p =
        at_least(measured.teacher_depth * plan.teacher.bits + teacher_offset_, bottom);
    const Lanes p = exp2(log_p);
    const Lanes m = p * plan.beta + (measured.soft_exp * (1 - plan.beta) + FLT_MIN);
    return {p, log_p, log_q, log2_normal(m)};
  }

  float teacher_offset_ = 0;
  float mean_excess_ = 0;
  float factor_ = 0;
};

}  // namespace kloss::detail
