// From a row's merged statistics to its values, and with its factors to its gradient.
#pragma once

#include "terms/online_softmax.hpp"
#include "terms/unchosen.hpp"

namespace kloss::detail {

/// How much of each term's gradient a row gets.
struct RowFactors : Terms<float> {
  UnchosenFactors unchosen{};  ///< to be multiplied by the divergence's
};

/// Whether the teacher's probabilities are all 0, as a row of padding's are. Its divergence is 0.
KLOSS_INLINE bool teacher_is_all_zeros(const LossSpec& spec, const Statistics<float>& row) {
  return spec.teacher.curve == Curve::logarithm && row.teacher_sum == 0;
}

/// The few coefficients from which each element of a row's gradient, with respect to x, follows.
class RowGradient {
 public:
  /// The result is unspecified in lanes that are not columns.
  template <class Lanes>
  KLOSS_INLINE Lanes at(const Chunk<Lanes>& chunk) const {
    return at(chunk, shifter_.shift(chunk));
  }

  template <class Lanes>
  KLOSS_INLINE Lanes at(const Chunk<Lanes>& chunk, const Shifted<Lanes>& shifted) const {
    return at(chunk, shifted,
              [&]() KLOSS_LAMBDA_INLINE { return unchosen_.tail_exp(spec_, chunk.student); });
  }

  /// For a far tail, `tail_exp()` gives the exponentials relative to that tail's maximum.
  template <class Lanes, class TailExp>
  KLOSS_INLINE Lanes at(const Chunk<Lanes>& chunk, const Shifted<Lanes>& shifted,
                        TailExp tail_exp) const {
    Lanes gradient = labels_.gradient(spec_, chunk, shifted);
    entropy_.add_gradient(spec_, shifted, gradient);
    unchosen_.add_gradient(spec_, shifted, tail_exp, gradient);
    if (divergence_.student != 0) {
      with_divergence(spec_, [&]<class Term>(Term) KLOSS_LAMBDA_INLINE {
        Term::add_gradient(spec_, divergence_, shifted, gradient);
      });
    }
    if (spec_.student.curve == Curve::capped) gradient = gradient * shifted.slope;
    return gradient;
  }

  /// The gradient at one logit. `more` is added to it before the cap's slope is applied.
  KLOSS_INLINE float at_column(float x, int column, const Label& label, float more = 0) const {
    const Chunk<Single> chunk{x, 0, column, 0, 1, label.column - column};
    const Shifted<Single> shifted = shifter_.shift(chunk);
    return (at(chunk, shifted) + shifted.slope * more).part[0];
  }

  /// Each column's gradient includes this times its exponential, times its cap's slope.
  KLOSS_INLINE float exp_factor() const { return labels_.exp_factor() + unchosen_.exp_factor(); }

  /// Exponentials relative to the row's maximum are too small to give a far tail's gradient.
  KLOSS_INLINE bool has_far_tail() const { return unchosen_.is_far(); }

 private:
  friend class Row;

  /// `factors` are those of the gradient by u.
  KLOSS_INLINE RowGradient(const LossSpec& spec, const Label& label, const Statistics<float>& row,
                           const RowFactors& factors)
      : spec_(spec),
        shifter_(spec, row),
        labels_(spec, label, row, factors, NormaliserTerms::probability_factor(spec, row, factors)),
        entropy_(spec, row, factors.entropy),
        unchosen_(spec, row, factors.unchosen, factors.divergence * spec.softening) {
    const float factor = teacher_is_all_zeros(spec, row) ? 0 : factors.divergence * spec.softening;
    with_divergence(spec, [&]<class Term>(Term) KLOSS_LAMBDA_INLINE {
      divergence_ = Term::coefficients(spec, row, factor);
    });
  }

  const LossSpec& spec_;
  Shifter shifter_;
  LabelTerms labels_;
  EntropyTerm entropy_;
  UnchosenTerm unchosen_;
  DivergenceCoefficients divergence_;
};

/// One row, once its statistics are complete. The factors come afterwards, so they may depend on
/// the values.
class Row {
 public:
  KLOSS_INLINE Row(const LossSpec& spec, const Label& label, const Statistics<float>& statistics)
      : spec_(spec), label_(label), statistics_(statistics) {}

  KLOSS_INLINE Terms<double> values() const {
    Terms<double> values;
    NormaliserTerms::finish(spec_, statistics_, values);
    LabelTerms::finish(spec_, label_, statistics_, values);
    EntropyTerm::finish(spec_, statistics_, values);
    with_divergence(spec_, [&]<class Term>(Term) KLOSS_LAMBDA_INLINE {
      values.divergence = teacher_is_all_zeros(spec_, statistics_)
                              ? 0 * checked(statistics_.student_sum)
                              : Term::value(spec_, statistics_);
    });
    return values;
  }

  /// 0 if the row holds only NaN.
  KLOSS_INLINE int argmax() const {
    return statistics_.argmax == no_column ? 0 : statistics_.argmax;
  }

  /// The gradient of the sum of the terms, each times its factor.
  KLOSS_INLINE RowGradient gradient(RowFactors factors) const {
    const auto gain = static_cast<float>(spec_.student.gain);
    for_each_term([&](float& factor) KLOSS_LAMBDA_INLINE { factor *= gain; }, factors);
    return {spec_, label_, statistics_, factors};
  }

  /// A bound on the magnitude of every element of that gradient, except in chosen columns.
  KLOSS_INLINE float gradient_bound(const RowFactors& factors) const {
    const RowGradient of = gradient(factors);
    float bound =
        of.labels_.bound(spec_, statistics_) + of.entropy_.bound(spec_) + of.unchosen_.bound();
    if (of.divergence_.student == 0) return bound;
    with_divergence(spec_, [&]<class Term>(Term) KLOSS_LAMBDA_INLINE {
      bound += Term::bound(spec_, of.divergence_, soft_sum(spec_, statistics_));
    });
    return bound;
  }

 private:
  const LossSpec& spec_;
  Label label_;
  Statistics<float> statistics_;
};

}  // namespace kloss::detail
