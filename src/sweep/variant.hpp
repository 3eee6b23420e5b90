// The few compiled forms of each sweep.
//
// The formulas test every option at run time. A variant overwrites the options that it does not
// serve with constants, and the compiler then removes those tests and the code behind them.
#pragma once

#include "sweep/block.hpp"

namespace kloss::detail {

/// What a block needs, or what a variant serves, as a set of bits.
namespace feature {
// A block needs one of these curves, and one of these divergences.
inline constexpr unsigned linear = 1U << 0;
inline constexpr unsigned capped = 1U << 1;
inline constexpr unsigned no_teacher = 1U << 2;
inline constexpr unsigned forward_kl = 1U << 3;  ///< or a soft cross-entropy: the same sweep
inline constexpr unsigned reverse_kl = 1U << 4;
inline constexpr unsigned jsd = 1U << 5;

inline constexpr unsigned smoothing = 1U << 6;
inline constexpr unsigned entropy = 1U << 7;
inline constexpr unsigned softening = 1U << 8;
inline constexpr unsigned accumulation = 1U << 9;
inline constexpr unsigned rare = 1U << 10;  ///< all other options

inline constexpr unsigned teachers = forward_kl | reverse_kl | jsd;
inline constexpr unsigned common_labels = linear | no_teacher | smoothing | entropy | accumulation;
inline constexpr unsigned common_teacher = linear | teachers | entropy | softening | accumulation;
inline constexpr unsigned any_labels = common_labels | capped | rare;
inline constexpr unsigned any_teacher = common_teacher | capped | smoothing | rare;
}  // namespace feature

inline unsigned features_of(const Block& block) {
  const Plan& plan = block.plan;
  const bool odd_teacher = plan.has_teacher() && (plan.teacher.curve != Curve::linear ||
                                                  block.teacher.type != block.student.type);
  const bool rare = odd_teacher || plan.argmax || plan.student.high_cap ||
                    (plan.smoothed && plan.class_weights != nullptr);
  const unsigned divergence = !plan.has_teacher()                         ? feature::no_teacher
                              : plan.has_mixture()                        ? feature::jsd
                              : plan.divergence == Divergence::reverse_kl ? feature::reverse_kl
                                                                          : feature::forward_kl;
  return (plan.student.curve == Curve::capped ? feature::capped : feature::linear) | divergence |
         (plan.smoothed ? feature::smoothing : 0) | (plan.entropy ? feature::entropy : 0) |
         (plan.softened ? feature::softening : 0) | (block.accumulate ? feature::accumulation : 0) |
         (rare ? feature::rare : 0);
}

template <class StudentType, unsigned kServed>
struct Variant {
  using Student = StudentType;

  static KLOSS_INLINE constexpr bool serves(unsigned features) {
    return (features & ~kServed) == 0;
  }

  static KLOSS_INLINE Block narrow(Block block) {
    Plan& plan = block.plan;
    block.student.type = storage_type<Student>;
    // Only float32 logits, those of a linear source, have a gradient of another type.
    if (sizeof(Student) == 2) block.gradient.type = storage_type<Student>;

    const bool capped = serves(feature::capped) &&
                        (!serves(feature::linear) || plan.student.curve == Curve::capped);
    plan.student.curve = capped ? Curve::capped : Curve::linear;
    switch (kServed & feature::teachers) {
      case 0: plan.divergence = Divergence::none; break;
      case feature::forward_kl: plan.divergence = Divergence::forward_kl; break;
      case feature::reverse_kl: plan.divergence = Divergence::reverse_kl; break;
      case feature::jsd: plan.divergence = Divergence::jsd; break;
      default:
        if (!plan.has_teacher()) __builtin_unreachable();
    }
    if (!serves(feature::smoothing)) plan.smoothed = false;
    if (!serves(feature::entropy)) plan.entropy = false;
    if (!serves(feature::softening)) {
      plan.softened = false;
      plan.soft_bits = plan.student.bits;
    }
    if (!serves(feature::accumulation)) block.accumulate = false;
    plan.student.pairs = !serves(feature::rare);
    if (!serves(feature::rare)) {
      plan.teacher.curve = Curve::linear;
      block.teacher.type = storage_type<Student>;
      plan.argmax = plan.student.high_cap = false;
      plan.class_weights = nullptr;
    }
    return block;
  }
};

/// Variants to choose from, the narrowest first. Each costs seconds to compile.
template <unsigned... kServed>
struct Variants {
  /// Calls `use` with the first that serves `block`.
  template <class Student, class Use>
  static void choose(const Block& block, Use use) {
    const unsigned needed = features_of(block);
    const auto attempt = [&](auto variant) {
      if (variant.serves(needed)) use(variant);
      return variant.serves(needed);
    };
    (attempt(Variant<Student, kServed>{}) || ...);
  }
};

using GeneralVariants = Variants<feature::any_labels, feature::any_teacher>;

using CommonVariants = Variants<feature::common_labels, feature::common_teacher,
                                feature::any_labels, feature::any_teacher>;

/// For the single-read schedules, which have half the time per column that two passes have.
using TunedVariants =
    Variants<feature::linear | feature::no_teacher, feature::capped | feature::no_teacher,
             feature::linear | feature::forward_kl, feature::linear | feature::reverse_kl,
             feature::linear | feature::jsd,
             feature::linear | feature::no_teacher | feature::smoothing, feature::common_labels,
             feature::common_teacher, feature::any_labels, feature::any_teacher>;

}  // namespace kloss::detail
