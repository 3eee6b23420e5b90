// The terms with a label y: its log-probability u_y - L, and the cross-entropy
// (1 - a) w_y (L - u_y) + (a / V) sum_j w_j (L - u_j), for smoothing a and class weights w.
#pragma once

#include "terms/chunk.hpp"
#include "terms/normaliser.hpp"

namespace kloss::detail {

struct Label {
  int column;
  float class_weight;
};

class LabelTerms {
 public:
  template <class Lanes, class Sum>
  static KLOSS_INLINE void add(const Plan& plan, const Chunk<Lanes>& chunk,
                               const Measured<Lanes>& measured, Statistics<Sum>& sums) {
    if (!plan.smoothed) return;
    if (plan.class_weights == nullptr && chunk.whole()) {
      sums.depth_sum += measured.depth.fold();
      sums.weight_sum += static_cast<float>(Lanes::parts);
    } else {
      const Lanes weights = class_weights(plan, chunk);
      sums.depth_sum += if_equal(weights, 0, 0, weights * measured.depth).fold();
      sums.weight_sum += weights.fold();
    }
  }

  template <class Sum>
  static KLOSS_INLINE void rebase(const Plan& plan, const Shift<Sum>& shift,
                                  Statistics<Sum>& sums) {
    if (plan.smoothed) sums.depth_sum += sums.weight_sum * shift.student;
  }

  static KLOSS_INLINE void finish(const Plan& plan, const Label& label,
                                  const Statistics<float>& row, Terms<double>& values) {
    if (!plan.labels) return;
    const double log_sum = NormaliserTerms::log_sum(row);
    const double unit = ln2 * plan.student.bits;
    values.log_prob = unit * Gauge(plan.student, row.student_peak).depth(row.label_logit) - log_sum;
    values.cross_entropy =
        weighted(double{plan.label_share} * label.class_weight, -values.log_prob) + 0 * log_sum;
    if (plan.smoothed) {
      values.cross_entropy +=
          plan.uniform_share * (row.weight_sum * log_sum - unit * row.depth_sum);
    }
  }

  KLOSS_INLINE LabelTerms(const Plan& plan, const Label& label, const Terms<float>& factors)
      : at_label_(factors.cross_entropy * plan.label_share * label.class_weight - factors.log_prob),
        everywhere_(factors.cross_entropy * plan.uniform_share) {}

  /// The gradient is this times q, less the target.
  KLOSS_INLINE float probability_factor(const Plan& plan, const Statistics<float>& row) const {
    return plan.smoothed ? at_label_ + everywhere_ * row.weight_sum : at_label_;
  }

  template <class Lanes>
  KLOSS_INLINE void add_gradient(const Plan& plan, const Chunk<Lanes>& chunk,
                                 Lanes& gradient) const {
    if (plan.smoothed) {
      gradient = plan.class_weights == nullptr
                     ? gradient - everywhere_
                     : gradient - class_weights(plan, chunk) * everywhere_;
    }
    if (static_cast<unsigned>(chunk.label_lane) < Lanes::width) {
      const auto lane = static_cast<float>(chunk.label_lane);
      gradient = gradient - if_equal(Lanes::lane_numbers(), lane, at_label_, 0);
    }
  }

  KLOSS_INLINE float bound(const Plan& plan, const Statistics<float>& row) const {
    return fabsf(at_label_) + (plan.smoothed ? fabsf(everywhere_ * row.weight_sum) : 0);
  }

 private:
  /// 0 in the lanes that are not columns.
  template <class Lanes>
  static KLOSS_INLINE Lanes class_weights(const Plan& plan, const Chunk<Lanes>& chunk) {
    if (plan.class_weights == nullptr) return chunk.keep(1, 0);
    if (chunk.whole()) return Lanes::load(plan.class_weights + chunk.column);
    float weights[Lanes::width];
    KLOSS_UNROLL
    for (int lane = 0; lane < Lanes::width; ++lane) {
      const bool inside = lane >= chunk.first && lane < chunk.last;
      weights[lane] = inside ? plan.class_weights[chunk.column + lane] : 0;
    }
    return Lanes::load(weights);
  }

  float at_label_;
  float everywhere_;
};

}  // namespace kloss::detail
