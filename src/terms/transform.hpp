// From a stored value x to its shifted logit: u(x) less u at the running maximum.
//
// The formulas never compute u itself. They use `shifted`, where u(x) - u(max) = ln2 * bits *
// shifted. Each curve picks its unit so that `shifted` is accurate near the maximum, and no sum
// overflows.
#pragma once

#include "kloss/objective.hpp"
#include "simd/pack.hpp"

namespace kloss::detail {

enum class Curve {
  linear,     ///< shifted = (x - max) / 2^32
  capped,     ///< shifted = half the difference of the two tanh
  logarithm,  ///< shifted = log2(x / max): probabilities
};

/// A power of two, so that scaling before the subtraction rounds nothing.
inline constexpr float linear_unit = 0x1p-32F;
/// Below every finite shifted logit. It stands in for -inf where that is multiplied by a
/// probability of 0.
inline constexpr float log_of_zero = -0x1p100F;

/// With scales and temperatures within these, no product of the options leaves a float's range.
inline constexpr float least_scale = 1e-6F;
inline constexpr float most_scale = 1e6F;

struct LogitMap {
  Curve curve = Curve::linear;
  /// The cap is so high that u needs a more accurate difference of two nearby exponentials.
  bool high_cap = false;
  /// Set by the kernels that have registers for a second, faster form of the cap.
  bool shares_reciprocals = false;
  float bits = 1;         ///< log2 of the probability ratio per unit of shifted logit
  float floor = FLT_MIN;  ///< no maximum is lower, so that an empty slice has finite statistics
  float rate = 0;         ///< tanh is (E - 1) / (E + 1), with E = exp2(rate * x)
  float limit = 0;        ///< past this x, tanh is 1 and E would overflow
  double gain = 1;        ///< scale / temperature
  double height = 0;      ///< softcap / temperature

  static LogitMap of_probabilities(float temperature) {
    return {.curve = Curve::logarithm, .bits = 1 / temperature};
  }

  static LogitMap of_logits(const Transform& transform) {
    LogitMap map{.floor = -FLT_MAX, .gain = double{transform.scale} / transform.temperature};
    map.bits = static_cast<float>(map.gain / linear_unit / ln2);
    if (transform.softcap) {
      map.curve = Curve::capped;
      map.height = double{*transform.softcap} / transform.temperature;
      map.high_cap = map.height > 32 || transform.row_temperatures;
      map.bits = static_cast<float>(2 * map.height / ln2);
      map.rate = static_cast<float>(2 * map.gain / map.height / ln2);
      map.limit = 120 / map.rate;
    }
    return map;
  }

  KLOSS_INLINE void divide_by(float temperature) {
    bits /= temperature;
    gain /= temperature;
    height /= temperature;
  }

  KLOSS_INLINE double logit(float x) const {
    return curve == Curve::capped ? height * tanh(gain * x / height) : gain * x;
  }
};

template <class Lanes>
struct Point {
  Lanes shifted;
  Lanes slope;  ///< the cap's derivative, 1 - tanh^2; set for a capped curve only
};

/// Subtracts one maximum from one model's logits.
class MaxShift {
 public:
  KLOSS_INLINE MaxShift(const LogitMap& map, float max) : map_(map), max_(max) {
    using Ops = Math<float>;
    if (map.curve == Curve::linear) {
      origin_ = max * linear_unit;
    } else if (map.curve == Curve::logarithm) {
      origin_ = Ops::log2(max);
    } else {
      max_ = Ops::at_most(max, map.limit);
      origin_ = Ops::exp2(max_ * map.rate);
      damping_ = Ops::reciprocal(origin_ + 1);
      slope_factor_ = 4 * (origin_ + 1) * (origin_ + 1);
    }
  }

  /// The point of `base + x`. Only a linear curve takes a base.
  template <class Lanes>
  KLOSS_INLINE Point<Lanes> at(const Lanes& x, float base = 0) const {
    return point(x, base, map_.high_cap);
  }

  /// One value's shifted logit, always by the more accurate form.
  KLOSS_INLINE float shifted(float x) const { return point(Single(x), 0, true).shifted.part[0]; }

 private:
  template <class Lanes>
  KLOSS_INLINE Point<Lanes> point(const Lanes& x, float base, bool careful) const {
    if (map_.curve == Curve::linear) return {x * linear_unit - (origin_ - base * linear_unit), 1};
    if (map_.curve == Curve::logarithm) return {log2(x) - origin_, 1};

    // tanh(a) - tanh(b) = 2 (Ea - Eb) / ((Ea + 1) (Eb + 1)). Unlike the difference of two rounded
    // tanh, this keeps its accuracy where both are near 1, and so does the slope.
    constexpr bool scalars = Lanes::width == Lanes::parts;
    if (scalars && map_.shares_reciprocals && !careful && max_ < map_.limit / 5) {
      // Four columns share one reciprocal, which is safe while a product of five E cannot overflow.
      // That gains a tenth on a GPU, which has few units for reciprocals, and nothing on the host.
      const Lanes growth = exp2(x * map_.rate);
      const Lanes both = (growth + 1).divided_into(damping_);
      return {(growth - origin_) * both, growth * both * (both * slope_factor_)};
    }
    const Lanes limited = at_most(x, map_.limit);
    const Lanes growth = exp2(limited * map_.rate);
    // The vector exp2 rounds otherwise than the scalar one, and the maximum must give exactly 0.
    Lanes difference = growth - (scalars ? Lanes(origin_) : exp2(Lanes(max_ * map_.rate)));
    if (careful) {
      const Lanes step = (limited - max_) * map_.rate;
      difference = if_less(-1.5F, step, exp2_minus_one(step) * origin_, difference);
    }
    const Lanes damping = reciprocal(growth + 1);
    // Subtracting 2^-117 makes the slope exactly 0 from the limit on, where it would stay at
    // 2^-118.
    return {difference * damping * damping_,
            at_least(growth * damping * (damping * 4) - 0x1p-117F, 0)};
  }

  /// The minimax polynomial for 2^x - 1 on [-1.5, 0]: relative error 3e-9.
  template <class Lanes>
  static KLOSS_INLINE Lanes exp2_minus_one(const Lanes& x) {
    const Lanes series = ((x * 9.70102974e-6F + 1.43336103e-4F) * x + 1.32265163e-3F) * x;
    return ((((series + 9.61250812e-3F) * x + 0.0555026829F) * x + 0.240226373F) * x +
            0.693147182F) *
           x;
  }

  const LogitMap& map_;
  float max_;
  float origin_ = 0;
  float damping_ = 0;
  float slope_factor_ = 0;
};

}  // namespace kloss::detail
