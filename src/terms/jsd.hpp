// JSD = beta KL(p, m) + (1 - beta) KL(q, m), with m = beta p + (1 - beta) q, and
// dJSD/du_j = (1 - beta) q_j (log(q_j / m_j) - KL(q, m)).
//
// m needs both normalisers, hence a second round. There p, q and m are all multiplied by the
// student's sum: that keeps the logarithms of likely columns small, and so their rounding.
#pragma once

#include "terms/chunk.hpp"

namespace kloss::detail {

class Jsd {
 public:
  static constexpr Divergence kind = Divergence::jsd;
  static constexpr bool second_round = true;
  static constexpr int sums = 2;

  template <class Lanes, class Sum>
  static KLOSS_INLINE void add(const LossSpec& spec, const DivergenceCoefficients& row,
                               const Shifted<Lanes>& shifted, Statistics<Sum>& sums) {
    const Mixture<Lanes> mixture = mix(spec, row, shifted);
    sums.divergence[student_kl] += (shifted.soft_exp * (mixture.log_q - mixture.log_m)).fold();
    sums.divergence[teacher_kl] += (mixture.p * (mixture.log_p - mixture.log_m)).fold();
  }

  static KLOSS_INLINE double value(const LossSpec& spec, const Statistics<float>& row) {
    const double sum =
        spec.beta * row.divergence[teacher_kl] + (1 - spec.beta) * row.divergence[student_kl];
    return not_negative(ln2 * sum / shared_normaliser(spec, row));
  }

  /// Here the teacher's coefficient is added to log2 of its exponential, and not multiplied.
  static KLOSS_INLINE DivergenceCoefficients coefficients(const LossSpec& spec,
                                                          const Statistics<float>& row,
                                                          float factor) {
    const float sum = shared_normaliser(spec, row);
    const float teacher = Math<float>::log2_normal(sum * inverse(row.teacher_sum));
    if (factor == 0) return {0, teacher};
    return {factor * spec.student_share * static_cast<float>(ln2) * inverse(sum), teacher,
            row.divergence[student_kl] * inverse(sum)};
  }

  template <class Lanes>
  static KLOSS_INLINE void add_gradient(const LossSpec& spec, const DivergenceCoefficients& row,
                                        const Shifted<Lanes>& shifted, Lanes& gradient) {
    const Mixture<Lanes> mixture = mix(spec, row, shifted);
    gradient =
        gradient + shifted.soft_exp * row.student * (mixture.log_q - mixture.log_m - row.mean);
  }

  /// q log2(q / m) lies between -1 and -log2(1 - beta), and so does its sum.
  static KLOSS_INLINE float bound(const LossSpec& spec, const DivergenceCoefficients& row,
                                  float student_sum) {
    return fabsf(row.student) * student_sum * (1 - Math<float>::log2(spec.student_share));
  }

  static KLOSS_INLINE ClassTerm of_class(const LossSpec& spec, double log_p, double log_q) {
    const double log_m = log(spec.beta * exp(log_p) + (1 - spec.beta) * exp(log_q) + DBL_MIN);
    const double student = (1 - spec.beta) * expected(log_q, log_q - log_m);
    return {spec.beta * expected(log_p, log_p - log_m) + student, student};
  }

 private:
  static constexpr int student_kl = 0;  ///< the sum of q log2(q / m)
  static constexpr int teacher_kl = 1;  ///< the sum of p log2(p / m)

  template <class Lanes>
  struct Mixture {
    Lanes p;
    Lanes log_p;
    Lanes log_q;
    Lanes log_m;
  };

  /// The logarithms stay finite where a probability is 0, so that 0 log 0 is 0.
  template <class Lanes>
  static KLOSS_INLINE Mixture<Lanes> mix(const LossSpec& spec, const DivergenceCoefficients& row,
                                         const Shifted<Lanes>& shifted) {
    const Lanes log_q = at_least(shifted.student * spec.soft_bits, log_of_zero);
    const Lanes log_p = shifted.teacher * spec.teacher.bits + row.teacher;
    const Lanes p = exp2(log_p);
    const Lanes m = p * spec.teacher_share + (shifted.soft_exp * spec.student_share + FLT_MIN);
    return {p, at_least(log_p, log_of_zero), log_q, log2_normal(m)};
  }
};

}  // namespace kloss::detail
