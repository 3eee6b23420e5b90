// What a run of columns reduces to. Below, e is exp(u - u(max)) for the student.
#pragma once

#include "kloss/arguments.hpp"
#include "terms/spec.hpp"

namespace kloss::detail {

/// Columns are numbered by an int, with room to spare for the ends of a chunk.
inline constexpr int most_columns = 1 << 30;
inline constexpr int no_column = most_columns + most_columns / 2;
/// The id that the caller pads with.
inline constexpr int padding_id = -1;

/// `Sum` is float in memory, a vector register while the host sums, and double in a long merge.
template <class Sum>
struct Statistics {
  float student_max = -FLT_MAX;
  float teacher_max = -FLT_MAX;
  int argmax = no_column;  ///< the first column at the student's maximum

  Sum student_sum{};          ///< of e
  Sum label_logit{};          ///< the label's x, or 0 if the label is elsewhere
  Sum teacher_label_logit{};  ///< the teacher's x at the label, likewise
  Sum shifted_sum{};          ///< of class weight * shifted logit
  Sum weight_sum{};           ///< of class weight
  Sum entropy_sum{};          ///< of e * shifted logit
  Sum soft_sum{};             ///< of e at the divergence's temperature
  Sum teacher_sum{};          ///< of the teacher's e
  Sum divergence[2]{};        ///< each divergence says what it sums here
  Sum logit_sum{};            ///< of u, in the unit of the shifted logit
  Sum square_sum{};           ///< of e * e

  // Only a whole row has these; see set_aside.hpp.
  float off_label_sum = 0;  ///< of e over all columns but the label
  float tail_max = 0;       ///< of the columns that a top-k teacher does not list
  float tail_sum = 0;       ///< their `soft_sum`, relative to `tail_max`
};

/// A set of the fields of Statistics. The first round has the maxima and the sums.
enum class Fields {
  maxima = 1,
  sums = 2,
  first_round = 3,
  second_round = 4,
  whole_row = 8,
  all = 15
};

KLOSS_INLINE constexpr bool includes(Fields whole, Fields part) {
  return (static_cast<int>(whole) & static_cast<int>(part)) != 0;
}

KLOSS_INLINE constexpr Fields sums_of(Fields round) {
  return round == Fields::first_round ? Fields::sums : round;
}

/// For each of `fields` that the objective uses, calls `visit(join, field...)` with the function
/// that joins the field, and with that field of each of `statistics`.
KLOSS_CALLS_EITHER_SIDE
template <class Visit, class... Each>
KLOSS_INLINE void for_each_field(const LossSpec& spec, Fields fields, Visit visit,
                                 Each&... statistics) {
  if (includes(fields, Fields::maxima)) {
    visit(Greatest{}, statistics.student_max...);
    if (spec.has_teacher()) visit(Greatest{}, statistics.teacher_max...);
  }
  if (includes(fields, Fields::sums)) {
    visit(Plus{}, statistics.student_sum...);
    if (spec.labels) visit(Plus{}, statistics.label_logit...);
    if (spec.labels && spec.has_teacher()) visit(Plus{}, statistics.teacher_label_logit...);
    if (spec.smoothed) {
      visit(Plus{}, statistics.shifted_sum...);
      visit(Plus{}, statistics.weight_sum...);
    }
    if (spec.softened) visit(Plus{}, statistics.soft_sum...);
    if (spec.has_teacher()) visit(Plus{}, statistics.teacher_sum...);
  }
  // These are stored and loaded, but never combined.
  if (includes(fields, Fields::whole_row)) {
    if (spec.labels) visit(Plus{}, statistics.off_label_sum...);
    if (spec.sums_tail) {
      visit(Greatest{}, statistics.tail_max...);
      visit(Plus{}, statistics.tail_sum...);
    }
  }
  if (includes(fields, spec.second_round ? Fields::second_round : Fields::sums)) {
    if (spec.divergence_sums > 0) visit(Plus{}, statistics.divergence[0]...);
    if (spec.divergence_sums > 1) visit(Plus{}, statistics.divergence[1]...);
  }
  // Fields that `forward` may use and `backward` may not come last, so that both pack the rest
  // alike.
  if (includes(fields, Fields::sums)) {
    if (spec.entropy) visit(Plus{}, statistics.entropy_sum...);
    if (spec.argmax) visit(Least{}, statistics.argmax...);
    if (spec.moments) {
      visit(Plus{}, statistics.logit_sum...);
      visit(Plus{}, statistics.square_sum...);
    }
  }
}

/// The student's sum at the divergence's temperature.
template <class Sum>
KLOSS_INLINE Sum soft_sum(const LossSpec& spec, const Statistics<Sum>& statistics) {
  return spec.softened ? statistics.soft_sum : statistics.student_sum;
}

/// Statistics of no columns.
template <class Sum>
KLOSS_INLINE Statistics<Sum> empty_statistics(const LossSpec& spec) {
  return {.student_max = spec.student.floor, .teacher_max = spec.teacher.floor};
}

/// Copies `fields` from one precision to another.
template <class To, class From>
KLOSS_INLINE void copy_fields(const LossSpec& spec, Fields fields, Statistics<To>& to,
                              const Statistics<From>& from) {
  for_each_field(
      spec, fields,
      [](auto, auto& target, const auto& source) KLOSS_LAMBDA_INLINE {
        target = static_cast<std::remove_reference_t<decltype(target)>>(source);
      },
      to, from);
}

}  // namespace kloss::detail
