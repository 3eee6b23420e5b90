// From a stored value x to its logit u, measured from the largest value nearby: the peak.
//
// The formulas never form u. They use the column's depth, with u(x) - u(peak) = ln2 * bits * depth.
// Each curve picks the depth's unit so that it is accurate near the peak, and so that neither a
// depth nor a sum of depths can overflow.
#pragma once

#include "kloss/objective.hpp"
#include "lanes/pack.hpp"

namespace kloss::detail {

enum class Curve {
  linear,     ///< depth = (x - peak) / 2^32
  capped,     ///< depth = half the difference of the two tanh
  logarithm,  ///< depth = log2(x / peak): probabilities
};

/// A power of two, so that scaling before the subtraction rounds nothing.
inline constexpr float linear_depth_unit = 0x1p-32F;
/// Below every finite depth. It stands in for -inf where that is multiplied by a probability of 0.
inline constexpr float bottom = -0x1p100F;

struct Mapping {
  Curve curve = Curve::linear;
  /// The cap is so high that the rounding of two nearby exponentials would show in u.
  bool high_cap = false;
  /// Set by the kernels that have registers for a second, faster form of the cap.
  bool pairs = false;
  float bits = 1;         ///< log2 of the probability ratio per unit of depth
  float floor = FLT_MIN;  ///< no peak is lower, so that an empty slice has finite statistics
  float rate = 0;         ///< tanh is (E - 1) / (E + 1), with E = exp2(rate * x)
  float limit = 0;        ///< past this x, tanh is 1 and E would overflow
  double gain = 1;        ///< scale / temperature
  double height = 0;      ///< softcap / temperature

  static Mapping of_probabilities() { return {.curve = Curve::logarithm}; }

  static Mapping of_logits(const Transform& transform) {
    Mapping mapping{.floor = -FLT_MAX, .gain = double{transform.scale} / transform.temperature};
    mapping.bits = static_cast<float>(mapping.gain / linear_depth_unit / ln2);
    if (transform.softcap) {
      mapping.curve = Curve::capped;
      mapping.height = double{*transform.softcap} / transform.temperature;
      mapping.high_cap = mapping.height > 32;
      mapping.bits = static_cast<float>(2 * mapping.height / ln2);
      mapping.rate = static_cast<float>(2 * mapping.gain / mapping.height / ln2);
      mapping.limit = 120 / mapping.rate;
    }
    return mapping;
  }

  KLOSS_INLINE double logit(float x) const {
    return curve == Curve::capped ? height * tanh(gain * x / height) : gain * x;
  }
};

template <class Lanes>
struct Point {
  Lanes depth;
  Lanes slope;  ///< the cap's derivative, 1 - tanh^2; set for a capped curve only
};

/// A mapping at one peak.
class Gauge {
 public:
  KLOSS_INLINE Gauge(const Mapping& mapping, float peak) : mapping_(mapping), peak_(peak) {
    using Ops = Math<float>;
    if (mapping.curve == Curve::linear) {
      origin_ = peak * linear_depth_unit;
    } else if (mapping.curve == Curve::logarithm) {
      origin_ = Ops::log2(peak);
    } else {
      peak_ = Ops::at_most(peak, mapping.limit);
      origin_ = Ops::exp2(peak_ * mapping.rate);
      damping_ = Ops::reciprocal(origin_ + 1);
    }
  }

  template <class Lanes>
  KLOSS_INLINE Point<Lanes> measure(const Lanes& x) const {
    return measure(x, mapping_.high_cap);
  }

  /// One value's depth, with all the accuracy there is.
  KLOSS_INLINE float depth(float x) const { return measure(Single(x), true).depth.part[0]; }

 private:
  template <class Lanes>
  KLOSS_INLINE Point<Lanes> measure(const Lanes& x, bool careful) const {
    if (mapping_.curve == Curve::linear) return {x * linear_depth_unit - origin_, 1};
    if (mapping_.curve == Curve::logarithm) return {log2(x) - origin_, 1};

    // tanh(a) - tanh(b) = 2 (Ea - Eb) / ((Ea + 1) (Eb + 1)). Unlike the difference of two rounded
    // tanh, this keeps its accuracy where both are near 1, and so does the slope.
    if (mapping_.pairs && !careful && peak_ < mapping_.limit / 2) {
      // The usual case. No two E can overflow together, so they share one reciprocal.
      const Lanes growth = exp2(x * mapping_.rate);
      return point(growth - origin_, growth, paired_reciprocal(growth + 1));
    }
    const Lanes limited = at_most(x, mapping_.limit);
    const Lanes growth = exp2(limited * mapping_.rate);
    Lanes difference = growth - origin_;
    if (careful) {
      const Lanes step = (limited - peak_) * mapping_.rate;
      difference = if_less(-1.5F, step, exp2_minus_one(step) * origin_, difference);
    }
    Point<Lanes> result = point(difference, growth, reciprocal(growth + 1));
    // At the limit the slope would be 2^-118 for ever; past it, it is 0.
    result.slope = at_least(result.slope - 0x1p-117F, 0);
    return result;
  }

  template <class Lanes>
  KLOSS_INLINE Point<Lanes> point(const Lanes& difference, const Lanes& growth,
                                  const Lanes& damping) const {
    return {difference * damping * damping_, growth * damping * (damping * 4)};
  }

  /// The minimax polynomial for 2^x - 1 on [-1.5, 0]: relative error 3e-9.
  template <class Lanes>
  static KLOSS_INLINE Lanes exp2_minus_one(const Lanes& x) {
    const Lanes series = ((x * 9.70102974e-6F + 1.43336103e-4F) * x + 1.32265163e-3F) * x;
    return ((((series + 9.61250812e-3F) * x + 0.0555026829F) * x + 0.240226373F) * x +
            0.693147182F) *
           x;
  }

  const Mapping& mapping_;
  float peak_;
  float origin_ = 0;
  float damping_ = 0;
};

}  // namespace kloss::detail
