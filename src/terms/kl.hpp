// The divergences that need one round: -sum p log q, KL(p, q) and KL(q, p).
//
// Each is the mean of a log-ratio of unnormalised probabilities, plus the logarithms of the
// normalisers. The ratio is taken column by column: near p = q, the difference of two separate sums
// would be lost to cancellation.
#pragma once

#include "terms/chunk.hpp"

namespace kloss::detail {

/// The forward form serves the cross-entropy too, whose log-ratio leaves the teacher out.
template <bool kReverse>
class Kl {
 public:
  static constexpr Divergence kind = kReverse ? Divergence::reverse_kl : Divergence::forward_kl;
  static constexpr bool second_round = false;
  /// One sum: the log-ratio times the exponential of the model that the divergence averages over.
  static constexpr int sums = 1;

  static KLOSS_INLINE void prepare(LossSpec& spec) {
    spec.log_ratio_bits = Greatest{}(spec.soft_bits, spec.teacher.bits);
    const float sign = kReverse ? 1 : -1;
    spec.student_slope = sign * spec.soft_bits / spec.log_ratio_bits;
    if (spec.divergence != Divergence::cross_entropy) {
      spec.teacher_slope = -sign * spec.teacher.bits / spec.log_ratio_bits;
    }
  }

  template <class Lanes, class Sum>
  static KLOSS_INLINE void add(const LossSpec& spec, const Shifted<Lanes>& shifted,
                               const Lanes& teacher_exp, Statistics<Sum>& sums) {
    const Lanes& averaging = kReverse ? shifted.soft_exp : teacher_exp;
    sums.divergence[0] += (averaging * log_ratio(spec, shifted)).fold();
  }

  template <class Sum>
  static KLOSS_INLINE void rescale_sums(const LossSpec& spec, const Rescaling<Sum>& by,
                                        Statistics<Sum>& sums) {
    const Sum step = spec.student_slope * by.student + spec.teacher_slope * by.teacher;
    Sum& sum = sums.divergence[0];
    sum = kReverse ? by.soft_exp * (sum + soft_sum(spec, sums) * step)
                   : by.teacher_exp * (sum + sums.teacher_sum * step);
  }

  static KLOSS_INLINE double value(const LossSpec& spec, const Statistics<float>& row) {
    const double student = checked(soft_sum(spec, row));
    const double teacher = checked(row.teacher_sum);
    // NaN comes from an infinite ratio whose probability, though positive, underflowed.
    const float sum = row.divergence[0] == row.divergence[0] ? row.divergence[0] : infinity;
    const double log_ratios = ln2 * spec.log_ratio_bits * sum;
    if (kReverse) return not_negative(log_ratios / student + log(teacher / student));
    const double ratio = spec.divergence == Divergence::forward_kl ? student / teacher : student;
    return not_negative(log_ratios / teacher + log(ratio));
  }

  /// The gradient is q - p, or q (log q - log p - KL) in reverse, where the normalisers cancel.
  static KLOSS_INLINE DivergenceCoefficients coefficients(const LossSpec& spec,
                                                          const Statistics<float>& row,
                                                          float factor) {
    if (factor == 0) return {};
    DivergenceCoefficients result{factor * inverse(soft_sum(spec, row)),
                                  factor * inverse(row.teacher_sum)};
    if (kReverse) {
      result.mean = row.divergence[0] * inverse(soft_sum(spec, row));
      result.student *= static_cast<float>(ln2) * spec.log_ratio_bits;
      if (!(result.mean < infinity && row.teacher_sum > 0)) result.student = not_a_number;
    }
    return result;
  }

  template <class Lanes>
  static KLOSS_INLINE void add_gradient(const LossSpec& spec, const DivergenceCoefficients& row,
                                        const Shifted<Lanes>& shifted, Lanes& gradient) {
    const Lanes student = shifted.soft_exp * row.student;
    if (kReverse) {
      gradient = gradient + student * (log_ratio(spec, shifted) - row.mean);
    } else {
      gradient = gradient + student - teacher_exp(spec, shifted) * row.teacher;
    }
  }

  /// In reverse, |q log(q / p)| is at most the KL plus the entropy, which is below 30 bits.
  static KLOSS_INLINE float bound(const LossSpec& spec, const DivergenceCoefficients& row,
                                  float student_sum) {
    if (!kReverse) return fabsf(row.student) + fabsf(row.teacher);
    const float most_entropy = 30 / spec.log_ratio_bits;
    return fabsf(row.student) * student_sum * (2 * fabsf(row.mean) + most_entropy);
  }

  static KLOSS_INLINE ClassTerm of_class(const LossSpec& spec, double log_p, double log_q) {
    if (kReverse) {
      const double value = expected(log_q, log_q - log_p);
      return {value, value + exp(log_q)};
    }
    return {expected(log_p, spec.top_k == Divergence::forward_kl ? log_p - log_q : -log_q),
            -exp(log_p)};
  }

 private:
  /// Finite wherever the averaging model's probability is 0, so that 0 log 0 is 0.
  template <class Lanes>
  static KLOSS_INLINE Lanes log_ratio(const LossSpec& spec, const Shifted<Lanes>& shifted) {
    return at_least(shifted.student * spec.student_slope + shifted.teacher * spec.teacher_slope,
                    log_of_zero);
  }
};

}  // namespace kloss::detail
