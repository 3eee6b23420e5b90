// What a schedule hands to the terms, and what the terms share.
#pragma once

#include "terms/statistics.hpp"

namespace kloss::detail {

/// Adjacent columns of one row. Lanes outside [first, last) are not columns, and hold -inf.
template <class Lanes>
struct Chunk {
  Lanes student;
  Lanes teacher;
  int column;  ///< lane 0's, in the whole vocabulary
  int first;
  int last;
  int label_lane = -1;  ///< any number outside the lanes if the label is elsewhere

  KLOSS_INLINE bool whole() const { return first <= 0 && last >= Lanes::width; }

  /// `values`, with `fill` in the lanes that are not columns.
  KLOSS_INLINE Lanes keep(const Lanes& values, float fill) const {
    const Lanes lane = Lanes::lane_numbers();
    return if_less(lane, static_cast<float>(first), fill,
                   if_less(lane, static_cast<float>(last), values, fill));
  }
};

/// A chunk measured from its peaks.
template <class Lanes>
struct Measured {
  Lanes depth;
  Lanes slope;
  Lanes exp;
  Lanes soft_exp;
  Lanes teacher_depth;
};

template <class Lanes>
KLOSS_INLINE Lanes teacher_exp(const Plan& plan, const Measured<Lanes>& measured) {
  return exp2(measured.teacher_depth * plan.teacher.bits);
}

/// How far the peaks of a part lie below those of the whole, and what that does to its
/// exponentials.
template <class Sum>
struct Shift {
  Sum student;
  Sum teacher;
  Sum exp;
  Sum soft_exp;
  Sum teacher_exp;
};

/// NaN if a row has no distribution: it holds NaN or +inf, or nothing but -inf.
template <class Real>
KLOSS_INLINE Real checked(Real sum) {
  return sum > 0 ? sum : static_cast<Real>(not_a_number);
}

KLOSS_INLINE float inverse(float sum) { return Math<float>::reciprocal(checked(sum)); }

/// A weight of 0 removes its term, even an infinite one.
template <class Real>
KLOSS_INLINE Real weighted(Real weight, Real value) {
  return weight == 0 ? 0 : weight * value;
}

/// Rounding can take a sum that is never negative just below 0.
KLOSS_INLINE double not_negative(double value) { return value < 0 ? 0 : value; }

}  // namespace kloss::detail
