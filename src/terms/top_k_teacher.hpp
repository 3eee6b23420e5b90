// A divergence from a teacher that lists a set S of columns.
//
// It is a sum of f(p, q) over classes: each column of S and, for some tails, all others as one.
// With each class's slope g = q df/dq and their sum G, the gradient by u is g_j - q_j G on S. Off S
// it is q_j (g_tail / (1 - Q) - G), or 0 if q is normalised over S.
#pragma once

#include "terms/divergences.hpp"
#include "terms/unchosen.hpp"

namespace kloss::detail {

/// What a row's log-probabilities l on S reduce to.
struct ListedTeacher {
  float max = -FLT_MAX;
  double log_sum = 0;  ///< of exp((l - max) * softening), if p is normalised
  double mass = 0;     ///< of p, or NaN if that is no distribution
  int count = 0;       ///< of S
};

struct TopKTeacher {
  /// How far rounding may take P from 1, when S holds all of the teacher's probability.
  static constexpr double mass_slack = 0.05;

  Tail tail = Tail::bucket;
  double tail_floor = 0;
  double softening = 1;  ///< 1 / the teacher's temperature

  KLOSS_INLINE bool is_normalised() const {
    return tail == Tail::zero || tail == Tail::renormalize;
  }

  /// Whether 1 - Q enters the divergence.
  bool has_tail_class(Divergence kind) const {
    return tail == Tail::bucket || (tail == Tail::zero && !averages_over_teacher(kind));
  }

  /// Whether the unchosen columns' factors follow from the teacher alone; see `early_factors`.
  bool knows_factors_early(Divergence kind) const {
    return tail == Tail::renormalize || averages_over_teacher(kind);
  }

  KLOSS_INLINE double shifted(const ListedTeacher& row, float log_prob) const {
    return (double{log_prob} - row.max) * softening;
  }

  KLOSS_INLINE double log_p(const ListedTeacher& row, float log_prob) const {
    return is_normalised() ? shifted(row, log_prob) - row.log_sum : log_prob;
  }

  /// `sum` is that of exp(shifted) over S.
  KLOSS_INLINE void complete(ListedTeacher& row, double sum) const {
    if (is_normalised()) row.log_sum = log(sum);
    row.mass = is_normalised() ? 1 + 0 * row.log_sum : sum * exp(double{row.max});
  }

  /// Whether the values cannot be log-probabilities, as raw logits usually cannot.
  KLOSS_INLINE bool exceeds_one(const ListedTeacher& row) const {
    return !is_normalised() && (row.mass > 1 + mass_slack || row.max > log(1 + mass_slack));
  }

  /// Whether p / P is 0 / 0. Such a row adds 0, as a dense row of zero probabilities does.
  KLOSS_INLINE bool is_all_zeros(const ListedTeacher& row) const {
    return row.log_sum == -infinity;
  }

  KLOSS_INLINE double tail_mass(const ListedTeacher& row) const {
    return tail == Tail::bucket ? Greatest{}(1 - row.mass, tail_floor) : 0;
  }

  /// For the forward KL and the cross-entropy. Each class's slope is -p, whatever the student is.
  KLOSS_INLINE UnchosenFactors early_factors(const ListedTeacher& row) const {
    if (is_all_zeros(row)) return {};
    const double rest = tail_mass(row);
    return factors(-row.mass - rest, -rest);
  }

  KLOSS_INLINE UnchosenFactors factors(double slopes, double tail_slope) const {
    if (tail == Tail::renormalize) return {};
    return {static_cast<float>(-slopes), static_cast<float>(tail_slope)};
  }

  static KLOSS_INLINE ClassTerm of_class(const LossSpec& spec, double log_p, double log_q) {
    ClassTerm result;
    with_divergence(spec.top_k, [&]<class Term>(Term) KLOSS_LAMBDA_INLINE {
      result = Term::of_class(spec, log_p, log_q);
    });
    return result;
  }

  KLOSS_INLINE ClassTerm of_tail(const LossSpec& spec, const ListedTeacher& teacher,
                                 const Statistics<float>& row) const {
    if (!spec.sums_tail) return {};
    // If the student has no other column, take the teacher's small remainder for rounding.
    if (row.tail_sum == 0 && 1 - teacher.mass <= mass_slack) return {};
    const double log_q =
        ln2 * UnchosenTerm::tail_bits(spec, row) + log(double{row.tail_sum} / soft_sum(spec, row));
    return of_class(spec, log(tail_mass(teacher)), log_q);
  }

 private:
  static bool averages_over_teacher(Divergence kind) {
    return kind == Divergence::cross_entropy || kind == Divergence::forward_kl;
  }
};

/// Null for a number that is no Tail.
constexpr const char* name_of(Tail tail) {
  switch (tail) {
    case Tail::bucket: return "bucket";
    case Tail::drop: return "drop";
    case Tail::zero: return "zero";
    case Tail::renormalize: return "renormalize";
  }
  return nullptr;
}

/// Call this after `set_divergence`. The sweeps then see no teacher.
inline void set_top_k(LossSpec& spec, const TopKTeacher& teacher) {
  spec.top_k = spec.divergence;
  spec.sums_tail = teacher.has_tail_class(spec.top_k);
  remove_teacher(spec);
}

}  // namespace kloss::detail
