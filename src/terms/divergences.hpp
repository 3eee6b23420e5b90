// Each kind of divergence: its name, and the class that computes it. Such a class has
//
//   kind                       its enumerator
//   second_round               whether its sums need both models' normalisers first
//   sums                       how many of Statistics::divergence it fills
//   add                        a chunk's share of those sums
//   value                      the row's divergence
//   coefficients, add_gradient its gradient by u, times a factor
//   bound                      on any element of that gradient
//   of_class                   its term for one class, from log p and log q
//
// One that sums in the first round also has `rescale_sums`. `prepare` is optional.
//
// With `overwrites_teacher`, the second round's `add` replaces the teacher's logits by all that the
// gradient needs of them, as numbers that every storage type holds exactly. The single read keeps
// those, which makes total variation a tenth faster.
#pragma once

#include "terms/jsd.hpp"
#include "terms/kl.hpp"
#include "terms/tvd.hpp"

namespace kloss::detail {

/// Null for a number that is no Divergence.
constexpr const char* name_of(Divergence kind) {
  switch (kind) {
    case Divergence::none: return "none";
    case Divergence::cross_entropy: return "cross_entropy";
    case Divergence::forward_kl: return "forward_kl";
    case Divergence::reverse_kl: return "reverse_kl";
    case Divergence::jsd: return "jsd";
    case Divergence::tvd: return "tvd";
  }
  return nullptr;
}

/// Whether the divergence may be taken from rounded logits. That would change some of the signs in
/// total variation's gradient, and double its error.
constexpr bool tolerates_rounding(Divergence kind) { return kind != Divergence::tvd; }

/// Calls `use` with a value of the divergence's class, if there is a divergence.
KLOSS_CALLS_EITHER_SIDE
template <class Use>
KLOSS_INLINE void with_divergence(Divergence kind, Use use) {
  switch (kind) {
    case Divergence::none: return;
    case Divergence::cross_entropy:
    case Divergence::forward_kl: return use(Kl<false>{});
    case Divergence::reverse_kl: return use(Kl<true>{});
    case Divergence::jsd: return use(Jsd{});
    case Divergence::tvd: return use(Tvd{});
  }
  unreachable();
}

/// The same for a spec. If its number of rounds is a constant, the other classes compile to
/// nothing.
KLOSS_CALLS_EITHER_SIDE
template <class Use>
KLOSS_INLINE void with_divergence(const LossSpec& spec, Use use) {
  with_divergence(spec.divergence, [&]<class Term>(Term term) KLOSS_LAMBDA_INLINE {
    if (Term::second_round != spec.second_round) unreachable();
    use(term);
  });
}

/// Says in `spec` which statistics the class gathers.
template <class Term>
KLOSS_INLINE void set_rounds(LossSpec& spec) {
  spec.divergence_sums = Term::sums;
  spec.second_round = Term::second_round;
}

/// Sets what the divergence's class derives from the two models' maps.
KLOSS_INLINE void prepare_divergence(LossSpec& spec) {
  with_divergence(spec, [&]<class Term>(Term) KLOSS_LAMBDA_INLINE {
    if constexpr (requires { Term::prepare(spec); }) Term::prepare(spec);
  });
}

/// `temperatures` is read only if the rows have them.
KLOSS_INLINE LossSpec spec_of_row(LossSpec spec, const Temperatures& temperatures) {
  if (!spec.row_temperatures) return spec;
  spec.student.divide_by(temperatures.student);
  spec.soft_bits /= temperatures.student;
  if (spec.has_teacher()) spec.teacher.divide_by(temperatures.teacher);
  prepare_divergence(spec);
  return spec;
}

/// Completes a spec that has both models' maps.
inline void set_divergence(LossSpec& spec, Divergence kind, float temperature, double beta) {
  spec.divergence = kind;
  if (kind == Divergence::jsd && beta == 0) spec.divergence = Divergence::forward_kl;
  if (kind == Divergence::jsd && beta == 1) spec.divergence = Divergence::reverse_kl;
  spec.beta = beta;
  spec.teacher_share = static_cast<float>(beta);
  spec.student_share = static_cast<float>(1 - beta);
  spec.softened = temperature != 1;
  spec.softening = 1 / temperature;
  spec.soft_bits = spec.student.bits / temperature;
  with_divergence(spec.divergence, [&]<class Term>(Term) { set_rounds<Term>(spec); });
  prepare_divergence(spec);
}

}  // namespace kloss::detail
