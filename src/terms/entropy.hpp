// H = -sum q log q, and dH/du_j = -q_j (log q_j + H).
#pragma once

#include "terms/chunk.hpp"
#include "terms/normaliser.hpp"

namespace kloss::detail {

class EntropyTerm {
 public:
  template <class Lanes, class Sum>
  static KLOSS_INLINE void add(const LossSpec& spec, const Shifted<Lanes>& shifted,
                               Statistics<Sum>& sums) {
    if (spec.entropy)
      sums.entropy_sum += (shifted.exp * at_least(shifted.student, log_of_zero)).fold();
  }

  template <class Sum>
  static KLOSS_INLINE void rescale_sums(const LossSpec& spec, const Rescaling<Sum>& by,
                                        Statistics<Sum>& sums) {
    if (!spec.entropy) return;
    sums.entropy_sum = by.exp * (sums.entropy_sum + sums.student_sum * by.student);
  }

  static KLOSS_INLINE void finish(const LossSpec& spec, const Statistics<float>& row,
                                  Terms<double>& values) {
    if (!spec.entropy) return;
    values.entropy = not_negative(NormaliserTerms::log_sum(row) -
                                  ln2 * spec.student.bits * row.entropy_sum / row.student_sum);
  }

  /// log q_j + H is the column's shifted logit less their mean: the normaliser cancels.
  KLOSS_INLINE EntropyTerm(const LossSpec& spec, const Statistics<float>& row, float factor) {
    if (!spec.entropy || factor == 0) return;
    mean_shifted_ = row.entropy_sum * inverse(row.student_sum);
    factor_ = -factor * inverse(row.student_sum) * (static_cast<float>(ln2) * spec.student.bits);
  }

  template <class Lanes>
  KLOSS_INLINE void add_gradient(const LossSpec& spec, const Shifted<Lanes>& shifted,
                                 Lanes& gradient) const {
    if (!spec.entropy || factor_ == 0) return;
    gradient =
        gradient + shifted.exp * factor_ * (at_least(shifted.student, log_of_zero) - mean_shifted_);
  }

  /// This uses that |e log2 e| < 1 for any e in [0, 1].
  KLOSS_INLINE float bound(const LossSpec& spec) const {
    return fabsf(factor_) * (1 / spec.student.bits - mean_shifted_);
  }

 private:
  float mean_shifted_ = 0;
  float factor_ = 0;
};

}  // namespace kloss::detail
