// What a schedule hands to the terms, and what the terms share.
#pragma once

#include "terms/statistics.hpp"

namespace kloss::detail {

/// Adjacent columns of one row. Lanes outside [first, last), and those in `holes`, do not count
/// as columns, and hold -inf.
template <class Lanes>
struct Chunk {
  using LaneSet = typename Lanes::LaneSet;

  Lanes student;
  Lanes teacher;
  int column;  ///< lane 0's, in the whole vocabulary
  int first;
  int last;
  int label_lane = -1;                  ///< any number outside the lanes if the label is elsewhere
  bool teacher_is_overwritten = false;  ///< by the second round; see divergences.hpp
  LaneSet holes = 0;  ///< columns that the first round sets aside; see set_aside.hpp
  /// If a model's lanes hold distances, this is their origin. Only the Shifter adds the origin, so
  /// such a chunk gives no argmax and no moments.
  float student_origin = 0;
  float teacher_origin = 0;

  KLOSS_INLINE bool whole() const { return first <= 0 && last >= Lanes::width && holes == 0; }

  /// `values`, with `fill` in the lanes that are not columns.
  KLOSS_INLINE Lanes keep(const Lanes& values, float fill) const {
    const Lanes lane = Lanes::lane_numbers();
    return if_less(lane, static_cast<float>(first), fill,
                   if_less(lane, static_cast<float>(last), values.replaced(holes, fill), fill));
  }

  /// The lane of a column of the whole vocabulary, or the empty set if it lies elsewhere.
  KLOSS_INLINE LaneSet lane_of(int wanted) const {
    const auto lane = static_cast<unsigned>(wanted - column);
    return lane < Lanes::width ? LaneSet{1} << lane : 0;
  }

  KLOSS_INLINE void set_aside(LaneSet lanes) {
    holes |= lanes;
    student = student.replaced(lanes, -infinity);
    teacher = teacher.replaced(lanes, -infinity);
  }
};

/// A chunk with each model's maximum subtracted.
template <class Lanes>
struct Shifted {
  Lanes student;
  Lanes slope;     ///< the derivative of the student's cap
  Lanes exp;       ///< exp(u - u(max)) for the student
  Lanes soft_exp;  ///< `exp` at the divergence's temperature
  Lanes teacher;
  bool teacher_is_overwritten = false;  ///< as for a Chunk
};

template <class Lanes>
KLOSS_INLINE Lanes teacher_exp(const LossSpec& spec, const Shifted<Lanes>& shifted) {
  return exp2(shifted.teacher * spec.teacher.bits);
}

/// How sums change when the maxima rise: the old maxima as shifted logits, and their exponentials.
template <class Sum>
struct Rescaling {
  Sum student;
  Sum teacher;
  Sum exp;
  Sum soft_exp;
  Sum teacher_exp;
};

/// What a divergence computes once for a row, for its second round and its gradient.
struct DivergenceCoefficients {
  float student = 0;  ///< multiplies the student's exponential; 0 if there is no gradient
  float teacher = 0;  ///< normalises the teacher's exponential
  float mean = 0;     ///< the mean under q that the gradient subtracts
};

/// One class's share f(p, q) of a divergence, or the sum of several.
struct ClassTerm {
  double value = 0;
  double slope = 0;  ///< q df/dq

  static KLOSS_INLINE ClassTerm identity() { return {}; }
  static KLOSS_INLINE void join(ClassTerm& into, const ClassTerm& part) {
    into.value += part.value;
    into.slope += part.slope;
  }
};

/// exp(log_weight) * value. A weight of exactly 0 gives 0, and any other times +inf gives +inf.
KLOSS_INLINE double expected(double log_weight, double value) {
  if (log_weight == -infinity) return 0;
  return value == infinity ? value : exp(log_weight) * value;
}

/// A row's sum of exponentials, or NaN if the row holds NaN, +inf, or nothing but -inf.
template <class Real>
KLOSS_INLINE Real checked(Real sum) {
  return sum > 0 ? sum : static_cast<Real>(not_a_number);
}

KLOSS_INLINE float inverse(float sum) { return Math<float>::reciprocal(checked(sum)); }

/// The student's sum at the divergence's temperature, or NaN unless both have a distribution.
KLOSS_INLINE float shared_normaliser(const LossSpec& spec, const Statistics<float>& row) {
  return row.teacher_sum > 0 ? checked(soft_sum(spec, row)) : not_a_number;
}

/// A weight of 0 removes its term, even an infinite one.
template <class Real>
KLOSS_INLINE Real weighted(Real weight, Real value) {
  return weight == 0 ? 0 : weight * value;
}

/// Rounding can take a sum that is never negative just below 0.
KLOSS_INLINE double not_negative(double value) { return value < 0 ? 0 : value; }

}  // namespace kloss::detail
