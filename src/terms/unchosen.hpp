// The gradient of the columns that a top-k teacher does not list. The listed ones are written
// afterwards; see top_k_teacher.hpp.
#pragma once

#include "terms/chunk.hpp"

namespace kloss::detail {

/// The gradient of an unchosen column is q (whole + tail / (1 - Q)).
struct UnchosenFactors {
  float whole = 0;
  float tail = 0;
};

class UnchosenTerm {
 public:
  /// log2 of the likeliest unchosen column's exponential, at the divergence's temperature.
  static KLOSS_INLINE double tail_bits(const LossSpec& spec, const Statistics<float>& row) {
    return double{MaxShift(spec.student, row.student_max).shifted(row.tail_max)} * spec.soft_bits;
  }

  KLOSS_INLINE UnchosenTerm(const LossSpec& spec, const Statistics<float>& row,
                            const UnchosenFactors& factors, float factor) {
    if (!spec.has_top_k() || factor == 0) return;
    whole_ = factor * factors.whole * inverse(soft_sum(spec, row));
    if (!spec.sums_tail || row.tail_sum == 0 || factors.tail == 0) return;
    tail_ = factor * factors.tail;
    tail_max_ = row.tail_max;
    const auto bits = static_cast<float>(tail_bits(spec, row));
    is_far_ = bits < far_bits;
    inverse_tail_ = inverse(row.tail_sum) * (is_far_ ? 1 : Math<float>::exp2(-bits));
  }

  /// The tail's two factors are applied one after the other, since their product may overflow.
  template <class Lanes, class TailExp>
  KLOSS_INLINE void add_gradient(const LossSpec& spec, const Shifted<Lanes>& shifted,
                                 TailExp tail_exp, Lanes& gradient) const {
    if (!spec.has_top_k()) return;
    Lanes exp = shifted.soft_exp;
    if (is_far_) {
      keep_branch();
      exp = tail_exp();
    }
    gradient = gradient + shifted.soft_exp * whole_ + exp * inverse_tail_ * tail_;
  }

  /// The exponentials of logits, relative to the tail's maximum.
  template <class Lanes>
  KLOSS_INLINE Lanes tail_exp(const LossSpec& spec, const Lanes& x) const {
    const MaxShift own(spec.student, tail_max_);
    return exp2(own.at(at_most(x, tail_max_)).shifted * spec.soft_bits);
  }

  /// Whether the tail lies so far below the row's maximum that it needs exponentials of its own.
  KLOSS_INLINE bool is_far() const { return is_far_; }

  /// For a tail that is not far.
  KLOSS_INLINE float exp_factor() const { return whole_ + inverse_tail_ * tail_; }

  KLOSS_INLINE float bound() const { return fabsf(whole_) + fabsf(tail_); }

 private:
  /// Above this, a column whose exponential underflows has less than 1e-19 of the tail.
  static constexpr float far_bits = -60;

  float whole_ = 0;
  float tail_ = 0;
  float inverse_tail_ = 0;
  float tail_max_ = 0;
  bool is_far_ = false;
};

}  // namespace kloss::detail
