// An objective and the outputs asked of it, in the form that kernels read.
#pragma once

#include "kloss/objective.hpp"
#include "terms/transform.hpp"

namespace kloss::detail {

struct Plan {
  Mapping student;
  Mapping teacher;
  Terms<float> weights;

  // What the statistics must hold, for the objective or for an output.
  bool labels = false;
  bool smoothed = false;
  bool entropy = false;
  bool argmax = false;
  Divergence divergence = Divergence::none;  ///< `jsd` only for 0 < beta < 1
  bool softened = false;                     ///< the divergence has a temperature of its own

  const float* class_weights = nullptr;
  float label_share = 1;    ///< 1 - smoothing
  float uniform_share = 0;  ///< smoothing / V

  float soft_bits = 0;  ///< the student's bits per depth, at the divergence's temperature
  float softening = 1;  ///< 1 / that temperature
  float beta = 0;
  /// A column's gap is student_gap * its student's depth + teacher_gap * its teacher's, in units of
  /// gap_bits: the logarithm that a KL or a soft cross-entropy averages.
  float student_gap = 0;
  float teacher_gap = 0;
  float gap_bits = 0;

  KLOSS_INLINE bool has_teacher() const { return divergence != Divergence::none; }
  KLOSS_INLINE bool has_mixture() const { return divergence == Divergence::jsd; }
  KLOSS_INLINE bool has_gap() const { return has_teacher() && !has_mixture(); }
};

/// Calls `visit` with the same member of each of `terms`, for every term.
#if defined(__NVCC__) && !defined(KLOSS_HOST_VECTORS)
#pragma nv_exec_check_disable
#endif
template <class Visit, class... Each>
KLOSS_INLINE void for_each_term(Visit visit, Each&... terms) {
  visit(terms.cross_entropy...);
  visit(terms.z_loss...);
  visit(terms.log_sum_exp...);
  visit(terms.log_prob...);
  visit(terms.entropy...);
  visit(terms.divergence...);
}

}  // namespace kloss::detail
