// From the number of rows that count to the denominators of the loss.
#pragma once

#include "rows/block.hpp"

namespace kloss::detail {

/// Sums over the rows that are not ignored.
struct RowCounts {
  double rows = 0;
  double class_weight = 0;  ///< of their labels

  KLOSS_INLINE void add(const RowCounts& more) {
    rows += more.rows;
    class_weight += more.class_weight;
  }
};

struct RowReduction {
  Terms<float> weights;
  bool mean = false;  ///< otherwise the sums are divided by `divisor`
  Number divisor;
  bool has_term_upstream =
      false;  ///< a per-row output has a gradient, which no denominator affects

  /// With no row, or a denominator of 0, the loss is 0 whatever the rows hold.
  KLOSS_INLINE Denominators denominators(const RowCounts& counts) const {
    const double of_rows = mean ? counts.rows : divisor.at(0);
    const double of_labels = mean ? counts.class_weight : of_rows;
    if (counts.rows == 0 || of_rows == 0 || (of_labels == 0 && weights.cross_entropy != 0))
      return {.gradient_scale = 1, .no_gradient = !has_term_upstream};
    Denominators result{.count = static_cast<std::int64_t>(counts.rows), .gradient_scale = 1};
    for_each_term([&](double& inverse) { inverse = 1 / of_rows; }, result.inverse);
    result.inverse.cross_entropy = of_labels == 0 ? 0 : 1 / of_labels;
    for_each_term(
        [](float& factor, double inverse, float weight) {
          factor = static_cast<float>(weighted<double>(weight, inverse));
        },
        result.factor, result.inverse, weights);
    return result;
  }
};

}  // namespace kloss::detail
