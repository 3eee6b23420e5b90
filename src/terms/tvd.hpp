// TVD = sum |q - p| / 2, and dTVD/du_j = q_j (s_j - sum q s) / 2, with s the sign of q - p.
//
// The signs need both normalisers, hence a second round. There p and q are both multiplied by the
// student's sum.
#pragma once

#include "terms/chunk.hpp"

namespace kloss::detail {

class Tvd {
 public:
  static constexpr Divergence kind = Divergence::tvd;
  static constexpr bool second_round = true;
  static constexpr int sums = 2;
  static constexpr bool overwrites_teacher = true;  ///< by the signs

  template <class Lanes, class Sum>
  static KLOSS_INLINE void add(const LossSpec& spec, const DivergenceCoefficients& row,
                               Shifted<Lanes>& shifted, Statistics<Sum>& sums) {
    const Lanes excess = difference(spec, row, shifted);
    sums.divergence[distance] += magnitude(excess).fold();
    shifted.teacher = sign(shifted.soft_exp, excess);
    sums.divergence[signs] += (shifted.soft_exp * shifted.teacher).fold();
  }

  static KLOSS_INLINE double value(const LossSpec& spec, const Statistics<float>& row) {
    return 0.5 * row.divergence[distance] / shared_normaliser(spec, row);
  }

  static KLOSS_INLINE DivergenceCoefficients coefficients(const LossSpec& spec,
                                                          const Statistics<float>& row,
                                                          float factor) {
    const float sum = shared_normaliser(spec, row);
    const float teacher = sum / row.teacher_sum;
    if (factor == 0) return {0, teacher};
    return {factor / 2 * inverse(sum), teacher, row.divergence[signs] * inverse(sum)};
  }

  template <class Lanes>
  static KLOSS_INLINE void add_gradient(const LossSpec& spec, const DivergenceCoefficients& row,
                                        const Shifted<Lanes>& shifted, Lanes& gradient) {
    const Lanes& q = shifted.soft_exp;
    const Lanes s =
        shifted.teacher_is_overwritten ? shifted.teacher : sign(q, difference(spec, row, shifted));
    gradient = gradient + q * (s * row.student - row.mean * row.student);
  }

  static KLOSS_INLINE float bound(const LossSpec& /*spec*/, const DivergenceCoefficients& row,
                                  float /*student_sum*/) {
    return 2 * fabsf(row.student);
  }

  static KLOSS_INLINE ClassTerm of_class(const LossSpec& /*spec*/, double log_p, double log_q) {
    const double q = exp(log_q);
    const double excess = q - exp(log_p);
    return {fabs(excess) / 2, fabs(excess) > q * tie ? copysign(q / 2, excess) : 0};
  }

 private:
  static constexpr int distance = 0;  ///< the sum of |q - p|
  static constexpr int signs = 1;     ///< the sum of q s

  /// Below this share of q, rounding could give q - p either sign, so its sign is 0. Equal models
  /// then get a gradient of 0, whatever their types and transforms.
  static constexpr float tie = 0x1p-17F;

  template <class Lanes>
  static KLOSS_INLINE Lanes difference(const LossSpec& spec, const DivergenceCoefficients& row,
                                       const Shifted<Lanes>& shifted) {
    return shifted.soft_exp - teacher_exp(spec, shifted) * row.teacher;
  }

  template <class Lanes>
  static KLOSS_INLINE Lanes sign(const Lanes& q, const Lanes& excess) {
    return if_less(q * tie, magnitude(excess), with_sign_of(Lanes(1), excess), 0);
  }
};

}  // namespace kloss::detail
