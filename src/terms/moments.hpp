// Two statistics without a gradient: the mean of u, and log sum q^2.
#pragma once

#include "terms/chunk.hpp"
#include "terms/normaliser.hpp"

namespace kloss::detail {

struct Moments {
  double mean_logit = 0;
  double log_sum_squares = 0;

  template <class Lanes, class Sum>
  static KLOSS_INLINE void add(const LossSpec& spec, const Chunk<Lanes>& chunk,
                               const Shifted<Lanes>& shifted, Statistics<Sum>& sums) {
    if (!spec.moments) return;
    // u is odd in x. So u(-|x|) - u(0) gives u, free of any rounding by the row's maximum.
    const Lanes& x = chunk.student;
    const Lanes below = MaxShift(spec.student, 0).at(at_most(x, 0 - x)).shifted;
    const Lanes logit = if_less(x, 0, below, 0 - below);
    sums.logit_sum += (chunk.whole() ? logit : chunk.keep(logit, 0)).fold();
    sums.square_sum += (shifted.exp * shifted.exp).fold();
  }

  template <class Sum>
  static KLOSS_INLINE void rescale_sums(const Rescaling<Sum>& by, Statistics<Sum>& sums) {
    sums.square_sum *= by.exp * by.exp;
  }

  static KLOSS_INLINE Moments of(const LossSpec& spec, const Statistics<float>& row,
                                 std::int64_t vocab_size) {
    const double log_sum = NormaliserTerms::log_sum(row);
    return {ln2 * spec.student.bits * row.logit_sum / static_cast<double>(vocab_size) + 0 * log_sum,
            log(double{row.square_sum}) - 2 * log_sum};
  }
};

}  // namespace kloss::detail
