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
  static KLOSS_INLINE void add(const LossSpec& spec, const Chunk<Lanes>& chunk,
                               const Shifted<Lanes>& shifted, Statistics<Sum>& sums) {
    if (!spec.smoothed) return;
    if (spec.class_weights == nullptr && chunk.whole()) {
      sums.shifted_sum += shifted.student.fold();
      sums.weight_sum += static_cast<float>(Lanes::parts);
    } else {
      const Lanes weights = class_weights(spec, chunk);
      sums.shifted_sum += if_equal(weights, 0, 0, weights * shifted.student).fold();
      sums.weight_sum += weights.fold();
    }
  }

  template <class Sum>
  static KLOSS_INLINE void rescale_sums(const LossSpec& spec, const Rescaling<Sum>& by,
                                        Statistics<Sum>& sums) {
    if (spec.smoothed) sums.shifted_sum += sums.weight_sum * by.student;
  }

  static KLOSS_INLINE void finish(const LossSpec& spec, const Label& label,
                                  const Statistics<float>& row, Terms<double>& values) {
    if (!spec.labels) return;
    const double log_sum = NormaliserTerms::log_sum_at_label(row);
    const double unit = ln2 * spec.student.bits;
    values.log_prob = NormaliserTerms::below_max(spec, row, row.label_logit) - log_sum;
    values.cross_entropy =
        weighted(double{spec.label_share} * label.class_weight, -values.log_prob) + 0 * log_sum;
    if (spec.smoothed) {
      values.cross_entropy +=
          spec.uniform_share * (row.weight_sum * log_sum - unit * row.shifted_sum);
    }
  }

  /// `shared_factor` is what the other terms multiply q by.
  KLOSS_INLINE LabelTerms(const LossSpec& spec, const Label& label, const Statistics<float>& row,
                          const Terms<float>& factors, float shared_factor)
      : at_label_(factors.cross_entropy * spec.label_share * label.class_weight - factors.log_prob),
        everywhere_(factors.cross_entropy * spec.uniform_share) {
    if (spec.smoothed) shared_factor += everywhere_ * row.weight_sum;
    const float inverse_sum = inverse(row.student_sum);
    exp_factor_ = (at_label_ + shared_factor) * inverse_sum;
    label_exp_factor_ = shared_factor * inverse_sum;
    others_share_ = at_label_ * (row.off_label_sum * inverse_sum);
  }

  /// Except at the label, the gradient is this times the exponential, less the smoothing.
  KLOSS_INLINE float exp_factor() const { return exp_factor_; }

  /// At the label, q - 1 would cancel, so this uses minus the other columns' probability instead.
  template <class Lanes>
  KLOSS_INLINE Lanes gradient(const LossSpec& spec, const Chunk<Lanes>& chunk,
                              const Shifted<Lanes>& shifted) const {
    Lanes result = shifted.exp * exp_factor_;
    if (static_cast<unsigned>(chunk.label_lane) < Lanes::width) {
      result = if_equal(Lanes::lane_numbers(), static_cast<float>(chunk.label_lane),
                        shifted.exp * label_exp_factor_ - others_share_, result);
    }
    if (!spec.smoothed) return result;
    return spec.class_weights == nullptr ? result - everywhere_
                                         : result - class_weights(spec, chunk) * everywhere_;
  }

  KLOSS_INLINE float bound(const LossSpec& spec, const Statistics<float>& row) const {
    return fabsf(exp_factor_) + fabsf(at_label_) +
           (spec.smoothed ? fabsf(everywhere_ * row.weight_sum) : 0);
  }

 private:
  /// 0 in the lanes that are not columns.
  template <class Lanes>
  static KLOSS_INLINE Lanes class_weights(const LossSpec& spec, const Chunk<Lanes>& chunk) {
    if (spec.class_weights == nullptr) return chunk.keep(1, 0);
    if (chunk.whole()) return Lanes::load(spec.class_weights + chunk.column);
    float weights[Lanes::width];
    KLOSS_UNROLL
    for (int lane = 0; lane < Lanes::width; ++lane) {
      const bool inside = lane >= chunk.first && lane < chunk.last;
      weights[lane] = inside ? spec.class_weights[chunk.column + lane] : 0;
    }
    return Lanes::load(weights).replaced(chunk.holes, 0);
  }

  float at_label_;
  float everywhere_;
  float exp_factor_;
  float label_exp_factor_;
  float others_share_;
};

}  // namespace kloss::detail
