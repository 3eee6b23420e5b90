// An objective and the outputs asked of it, in the form that kernels read.
#pragma once

#include "kloss/objective.hpp"
#include "terms/transform.hpp"

namespace kloss::detail {

/// One row's own temperatures.
struct Temperatures {
  float student;
  float teacher;
};

struct LossSpec {
  LogitMap student;
  LogitMap teacher;
  Terms<float> weights;

  // What the statistics must hold, for the objective or for an output.
  bool labels = false;
  bool smoothed = false;
  bool entropy = false;
  bool argmax = false;
  Divergence divergence = Divergence::none;  ///< `jsd` only for 0 < beta < 1
  bool softened = false;                     ///< the divergence has a temperature of its own
  bool row_temperatures = false;             ///< each row has a spec of its own; see `spec_of_row`
  bool moments = false;
  /// Replaces `divergence` for a top-k teacher, which the sweeps do not read.
  Divergence top_k = Divergence::none;
  bool sums_tail = false;  ///< `top_k` needs 1 - Q, so the first round sets the ids aside

  const float* class_weights = nullptr;
  float label_share = 1;    ///< 1 - smoothing
  float uniform_share = 0;  ///< smoothing / V

  float soft_bits = 0;  ///< `student.bits` at the divergence's temperature
  float softening = 1;  ///< 1 / that temperature

  // Set from the divergence's class.
  int divergence_sums = 0;    ///< how many of Statistics::divergence it uses
  bool second_round = false;  ///< those sums need both normalisers, and so a second round

  /// The JSD's mixture. Beta and 1 - beta are rounded to float separately, in case beta is near 1.
  double beta = 0;
  float teacher_share = 0;
  float student_share = 0;
  /// A KL or a soft cross-entropy averages this log-ratio, in bits:
  /// log_ratio_bits * (student_slope * student's shifted logit + teacher_slope * teacher's).
  float student_slope = 0;
  float teacher_slope = 0;
  float log_ratio_bits = 0;

  KLOSS_INLINE bool has_teacher() const { return divergence != Divergence::none; }
  KLOSS_INLINE bool has_top_k() const { return top_k != Divergence::none; }
};

KLOSS_INLINE void remove_teacher(LossSpec& spec) {
  spec.divergence = Divergence::none;
  spec.divergence_sums = 0;
  spec.second_round = false;
}

/// The spec of the terms that need no teacher.
inline LossSpec student_alone(LossSpec spec) {
  remove_teacher(spec);
  spec.softened = false;
  return spec;
}

inline constexpr Terms<const char*> term_names = {"cross_entropy", "z_loss",  "log_sum_exp",
                                                  "log_prob",      "entropy", "divergence"};

/// Calls `visit` with the same member of each of `terms`, for every term.
KLOSS_CALLS_EITHER_SIDE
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
