// From a row's merged statistics to its values, and with its factors to its gradient.
#pragma once

#include "terms/online_softmax.hpp"

namespace kloss::detail {

/// The few coefficients from which each element of a row's gradient, with respect to x, follows.
class RowGradient {
 public:
  /// Lanes that are not columns hold anything.
  template <class Lanes>
  KLOSS_INLINE Lanes at(const Chunk<Lanes>& chunk) const {
    return at(chunk, shifter_.shift(chunk));
  }

  template <class Lanes>
  KLOSS_INLINE Lanes at(const Chunk<Lanes>& chunk, const Shifted<Lanes>& shifted) const {
    Lanes gradient = shifted.exp * exp_factor_;
    labels_.add_gradient(spec_, chunk, gradient);
    entropy_.add_gradient(spec_, shifted, gradient);
    if (divergence_.student != 0) {
      with_divergence(spec_, [&]<class Term>(Term) KLOSS_LAMBDA_INLINE {
        Term::add_gradient(spec_, divergence_, shifted, gradient);
      });
    }
    if (spec_.student.curve == Curve::capped) gradient = gradient * shifted.slope;
    return gradient;
  }

  /// The gradient has this times each column's exponential, and times its cap's slope.
  KLOSS_INLINE float exp_factor() const { return exp_factor_; }

 private:
  friend class Row;

  /// `factors` are those of the gradient by u.
  KLOSS_INLINE RowGradient(const LossSpec& spec, const Label& label, const Statistics<float>& row,
                           const Terms<float>& factors)
      : spec_(spec),
        shifter_(spec, row),
        labels_(spec, label, factors),
        entropy_(spec, row, factors.entropy),
        exp_factor_((labels_.probability_factor(spec, row) +
                     NormaliserTerms::probability_factor(spec, row, factors)) *
                    inverse(row.student_sum)) {
    with_divergence(spec, [&]<class Term>(Term) KLOSS_LAMBDA_INLINE {
      divergence_ = Term::coefficients(spec, row, factors.divergence * spec.softening);
    });
  }

  const LossSpec& spec_;
  Shifter shifter_;
  LabelTerms labels_;
  EntropyTerm entropy_;
  DivergenceCoefficients divergence_;
  float exp_factor_;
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
      values.divergence = Term::value(spec_, statistics_);
    });
    return values;
  }

  /// 0 for a row without a number.
  KLOSS_INLINE int argmax() const {
    return statistics_.argmax == no_column ? 0 : statistics_.argmax;
  }

  /// Of the terms, each times its factor.
  KLOSS_INLINE RowGradient gradient(Terms<float> factors) const {
    const auto gain = static_cast<float>(spec_.student.gain);
    for_each_term([&](float& factor) KLOSS_LAMBDA_INLINE { factor *= gain; }, factors);
    return {spec_, label_, statistics_, factors};
  }

  /// No element of that gradient is larger.
  KLOSS_INLINE float gradient_bound(const Terms<float>& factors) const {
    const RowGradient of = gradient(factors);
    float bound =
        fabsf(of.exp_factor_) + of.labels_.bound(spec_, statistics_) + of.entropy_.bound(spec_);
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
