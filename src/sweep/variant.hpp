// The variants that each sweep is compiled in.
//
// The formulas test every option at run time. A variant overwrites the options that it does not
// serve with constants, and the compiler then removes those tests and the code behind them.
#pragma once

#include "rows/block.hpp"
#include "terms/divergences.hpp"

namespace kloss::detail {

/// What a block needs, or what a variant serves, as a set of bits.
namespace feature {
// A block needs `linear` or `capped`, and one of `no_teacher`, `one_round` and `two_rounds`.
inline constexpr unsigned linear = 1U << 0;
inline constexpr unsigned capped = 1U << 1;
inline constexpr unsigned no_teacher = 1U << 2;
inline constexpr unsigned one_round = 1U << 3;
inline constexpr unsigned two_rounds = 1U << 4;
inline constexpr unsigned teacher = one_round | two_rounds;

inline constexpr unsigned smoothing = 1U << 5;
inline constexpr unsigned entropy = 1U << 6;
inline constexpr unsigned softening = 1U << 7;
inline constexpr unsigned accumulation = 1U << 8;
inline constexpr unsigned row_temperatures = 1U << 9;
inline constexpr unsigned chosen = 1U << 10;
inline constexpr unsigned moments = 1U << 11;
inline constexpr unsigned argmax = 1U << 12;
/// The teacher's logits are stored otherwise than the student's.
inline constexpr unsigned unlike_teacher = 1U << 13;
inline constexpr unsigned rare = 1U << 14;  ///< all other options
/// The student is float16 distances. A variant that serves this serves no other block.
inline constexpr unsigned distances = 1U << 15;
/// A fused producer stores the logits, for a top-k.
inline constexpr unsigned storing = 1U << 16;

// Only for a variant.
/// It is compiled once for each class of divergence.
inline constexpr unsigned per_divergence = 1U << 17;
/// It serves only blocks that have either labels or a teacher.
inline constexpr unsigned one_target = 1U << 18;

inline constexpr unsigned common_labels = linear | no_teacher | smoothing | entropy | accumulation;
inline constexpr unsigned common_teacher = linear | entropy | softening | accumulation;
inline constexpr unsigned common_chosen = linear | no_teacher | entropy | chosen;
inline constexpr unsigned any_labels =
    common_labels | capped | rare | row_temperatures | chosen | softening | moments | argmax;
inline constexpr unsigned any_teacher = common_teacher | teacher | capped | smoothing | rare |
                                        row_temperatures | moments | argmax | unlike_teacher;
inline constexpr unsigned any_distances = (any_teacher & ~(capped | row_temperatures)) | distances;
}  // namespace feature

inline unsigned features_of(const Block& block) {
  const LossSpec& spec = block.spec;
  const bool distances = block.student_origins.values != nullptr;
  const bool unlike_teacher =
      spec.has_teacher() && (block.teacher.type != block.student.type ||
                             distances != (block.teacher_origins.values != nullptr));
  const bool rare = (spec.has_teacher() && spec.teacher.curve != Curve::linear) ||
                    spec.student.high_cap || (spec.smoothed && spec.class_weights != nullptr);
  return (spec.student.curve == Curve::capped ? feature::capped : feature::linear) |
         (!spec.has_teacher() ? feature::no_teacher
          : spec.second_round ? feature::two_rounds
                              : feature::one_round) |
         (spec.smoothed ? feature::smoothing : 0) | (spec.entropy ? feature::entropy : 0) |
         (spec.softened ? feature::softening : 0) | (block.accumulate ? feature::accumulation : 0) |
         (rare ? feature::rare : 0) | (spec.row_temperatures ? feature::row_temperatures : 0) |
         (block.chosen.count > 0 ? feature::chosen : 0) | (spec.moments ? feature::moments : 0) |
         (spec.argmax ? feature::argmax : 0) | (distances ? feature::distances : 0) |
         (unlike_teacher ? feature::unlike_teacher : 0);
}

/// `Term` is the class of the one divergence that it serves, or void.
template <class StudentType, unsigned kServed, class Term = void>
struct Variant {
  using Student = StudentType;
  static constexpr bool has_teacher = (kServed & feature::teacher) != 0;
  /// Plain labels, with at most the entropy and the argmax. Such a kernel needs the fewest
  /// registers.
  static constexpr bool is_minimal =
      (kServed & ~(feature::linear | feature::no_teacher | feature::entropy | feature::argmax |
                   feature::storing | feature::one_target)) == 0;

  /// Except at the label, the gradient is a multiple of the exponential times the cap's slope.
  static constexpr bool is_plain = (kServed & ~(feature::linear | feature::capped |
                                                feature::no_teacher | feature::one_target)) == 0;

  /// Some terms would count a column that holds -inf, so Chunk::holes must name the set-aside ones.
  static constexpr bool needs_holes = (kServed & ~(feature::common_chosen | feature::argmax |
                                                   feature::storing | feature::one_target)) != 0;

  /// See divergences.hpp.
  static constexpr bool overwrites_teacher = requires { Term::overwrites_teacher; };

  /// The chunks that a thread loads before it uses any: 64 bytes, which stay in registers.
  static constexpr int chunks_per_batch = has_teacher ? 2 : 4;

  static KLOSS_INLINE constexpr bool serves(unsigned features) {
    return (features & ~kServed) == 0;
  }

  /// `block`, with constants for the options that this variant does not serve.
  static KLOSS_INLINE Block narrow(Block block) {
    LossSpec& spec = block.spec;
    block.student.type = storage_type<Student>;
    // Only a linear source's float32 logits or distances have a gradient of another type.
    if (sizeof(Student) == 2) block.gradient.type = storage_type<Student>;
    if (!serves(feature::distances)) {
      block.student_origins.values = block.teacher_origins.values = nullptr;
    } else {
      block.gradient.type = Type::bfloat16;
      // Both models have the same runs. Saying so lets the compiler find a chunk's run once.
      block.teacher_origins.runs = block.student_origins.runs;
      block.teacher_origins.reciprocal = block.student_origins.reciprocal;
    }

    const bool capped = serves(feature::capped) &&
                        (!serves(feature::linear) || spec.student.curve == Curve::capped);
    spec.student.curve = capped ? Curve::capped : Curve::linear;
    if constexpr (!has_teacher) {
      remove_teacher(spec);
    } else if constexpr (!std::is_void_v<Term>) {
      spec.divergence = Term::kind;
      set_rounds<Term>(spec);
    } else {
      if (!spec.has_teacher()) unreachable();
      if (!serves(feature::teacher)) spec.second_round = serves(feature::two_rounds);
    }
    if (!serves(feature::smoothing)) spec.smoothed = false;
    if (!serves(feature::entropy)) spec.entropy = false;
    // Fix `softened` to true, so that the compiler drops the branch. This is safe only because
    // each list has the unsoftened variant first.
    if (serves(feature::softening | feature::per_divergence)) spec.softened = true;
    if (!serves(feature::softening)) {
      spec.softened = false;
      spec.soft_bits = spec.student.bits;
    }
    if (!serves(feature::accumulation)) block.accumulate = false;
    if (!serves(feature::row_temperatures)) spec.row_temperatures = false;
    if (!serves(feature::chosen)) {
      block.chosen.count = 0;
      spec.top_k = Divergence::none;
      spec.sums_tail = false;
    }
    if (!serves(feature::unlike_teacher)) block.teacher.type = storage_type<Student>;
    if (serves(feature::one_target)) spec.labels = !has_teacher;
    if (!serves(feature::argmax)) spec.argmax = false;
    if (!serves(feature::moments)) spec.moments = false;
    spec.student.shares_reciprocals = !serves(feature::rare);
    if (!serves(feature::rare)) {
      spec.teacher.curve = Curve::linear;
      spec.student.high_cap = false;
      spec.class_weights = nullptr;
    }
    return block;
  }
};

/// Variants to choose from, the narrowest first. Each costs seconds to compile.
template <unsigned... kServed>
struct Variants {
  /// Calls `use` with the first variant that serves `block`.
  template <class Student, class Use>
  static void choose(const Block& block, Use use) {
    const unsigned needed = features_of(block);
    if (!(attempt<Student, kServed>(block, needed, use) || ...)) unreachable();
  }

 private:
  template <class Student, unsigned kFeatures, class Use>
  static bool attempt(const Block& block, unsigned needed, Use& use) {
    if (!Variant<Student, kFeatures>::serves(needed)) return false;
    if ((kFeatures & feature::one_target) != 0 && block.spec.labels == block.spec.has_teacher())
      return false;
    if constexpr ((kFeatures & feature::per_divergence) != 0) {
      with_divergence(block.spec.divergence, [&]<class Term>(Term) {
        constexpr unsigned rounds = Term::second_round ? feature::two_rounds : feature::one_round;
        constexpr bool is_served =
            (kFeatures & feature::distances) == 0 || tolerates_rounding(Term::kind);
        if constexpr ((kFeatures & rounds) != 0 && is_served)
          use(Variant<Student, kFeatures, Term>{});
      });
    } else {
      use(Variant<Student, kFeatures>{});
    }
    return true;
  }
};

using GeneralVariants = Variants<feature::any_labels, feature::any_teacher>;

/// For the portable schedule on a device.
using CommonVariants = Variants<
    feature::linear | feature::no_teacher, feature::linear | feature::no_teacher | feature::entropy,
    feature::common_labels, feature::common_chosen, feature::common_teacher | feature::one_round,
    feature::common_teacher | feature::two_rounds, feature::any_labels, feature::any_teacher>;

/// For the single read and the host, where the instructions for each column limit the speed. On an
/// H200, the softened variants gain a quarter.
template <unsigned... kMore>
using TunedVariants = Variants<
    feature::linear | feature::no_teacher | feature::one_target,
    feature::capped | feature::no_teacher, kMore...,
    feature::linear | feature::teacher | feature::per_divergence,
    feature::linear | feature::teacher | feature::softening | feature::per_divergence,
    feature::common_labels, feature::common_chosen, feature::common_teacher | feature::one_round,
    feature::common_teacher | feature::two_rounds, feature::any_labels, feature::any_teacher>;

/// Branches for the label's fields would lengthen a KL's exchange between teams.
using SingleReadVariants = TunedVariants<feature::linear | feature::one_round |
                                         feature::per_divergence | feature::one_target>;

/// For a student's distances: in the portable schedule, and in the single read.
using GeneralDistanceVariants = Variants<feature::any_distances>;
using SingleReadDistanceVariants = Variants<
    feature::distances | feature::linear | feature::teacher | feature::per_divergence,
    feature::distances | feature::linear | feature::teacher | feature::softening |
        feature::per_divergence,
    feature::distances | feature::common_teacher | feature::unlike_teacher | feature::one_round,
    feature::distances | feature::common_teacher | feature::unlike_teacher | feature::two_rounds,
    feature::any_distances>;

}  // namespace kloss::detail
