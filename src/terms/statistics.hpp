// What a run of columns reduces to. Below, e is exp(u - u(peak)) for the student.
#pragma once

#include "kloss/arguments.hpp"
#include "terms/plan.hpp"

namespace kloss::detail {

/// Columns are numbered by an int, with room to spare for the ends of a chunk.
inline constexpr int most_columns = 1 << 30;
inline constexpr int no_column = most_columns + most_columns / 2;

/// `Sum` is float in memory, a register of lanes while summing, and double in a long merge.
template <class Sum>
struct Statistics {
  float student_peak = -FLT_MAX;
  float teacher_peak = -FLT_MAX;
  int argmax = no_column;  ///< the first column at the student's peak

  Sum student_sum{};     ///< of e
  Sum label_logit{};     ///< the label's x, or 0 if the label is elsewhere
  Sum depth_sum{};       ///< of class weight * depth
  Sum weight_sum{};      ///< of class weight
  Sum entropy_sum{};     ///< of e * depth
  Sum soft_sum{};        ///< of e at the divergence's temperature
  Sum teacher_sum{};     ///< of the teacher's e
  Sum gap_sum{};         ///< of e * gap, with the e of the model that the divergence averages over
  Sum student_excess{};  ///< of q log2(q / m), times the soft sum
  Sum teacher_excess{};  ///< of p log2(p / m), times the soft sum
};

/// A whole row's statistics, as `forward` saves them.
struct RowStatistics : Statistics<float> {
  float unused[saved_width - sizeof(Statistics<float>) / sizeof(float)] = {};
};
static_assert(sizeof(RowStatistics) == saved_width * sizeof(float));

/// A set of fields. Every objective needs the `softmax` round; JSD then needs `mixture`.
enum class Fields { peaks = 1, sums = 2, softmax = 3, mixture = 4, all = 7 };

KLOSS_INLINE constexpr bool includes(Fields whole, Fields part) {
  return (static_cast<int>(whole) & static_cast<int>(part)) != 0;
}

KLOSS_INLINE constexpr Fields sums_of(Fields round) {
  return round == Fields::softmax ? Fields::sums : round;
}

/// For each of `fields` that the plan uses, calls `visit` with the way that field combines, and
/// with that field of each of `statistics`.
#if defined(__NVCC__) && !defined(KLOSS_HOST_VECTORS)
#pragma nv_exec_check_disable
#endif
template <class Visit, class... Each>
KLOSS_INLINE void for_each_field(const Plan& plan, Fields fields, Visit visit,
                                 Each&... statistics) {
  if (includes(fields, Fields::peaks)) {
    visit(Greatest{}, statistics.student_peak...);
    if (plan.has_teacher()) visit(Greatest{}, statistics.teacher_peak...);
  }
  if (includes(fields, Fields::sums)) {
    visit(Plus{}, statistics.student_sum...);
    if (plan.labels) visit(Plus{}, statistics.label_logit...);
    if (plan.smoothed) {
      visit(Plus{}, statistics.depth_sum...);
      visit(Plus{}, statistics.weight_sum...);
    }
    if (plan.entropy) visit(Plus{}, statistics.entropy_sum...);
    if (plan.argmax) visit(Least{}, statistics.argmax...);
    if (plan.softened) visit(Plus{}, statistics.soft_sum...);
    if (plan.has_teacher()) visit(Plus{}, statistics.teacher_sum...);
    if (plan.has_gap()) visit(Plus{}, statistics.gap_sum...);
  }
  if (includes(fields, Fields::mixture) && plan.has_mixture()) {
    visit(Plus{}, statistics.student_excess...);
    visit(Plus{}, statistics.teacher_excess...);
  }
}

/// The student's sum at the divergence's temperature.
template <class Sum>
KLOSS_INLINE Sum soft_sum(const Plan& plan, const Statistics<Sum>& statistics) {
  return plan.softened ? statistics.soft_sum : statistics.student_sum;
}

/// Statistics of no columns.
template <class Sum>
KLOSS_INLINE Statistics<Sum> empty_statistics(const Plan& plan) {
  return {.student_peak = plan.student.floor, .teacher_peak = plan.teacher.floor};
}

/// Copies `fields` from one precision to another.
template <class To, class From>
KLOSS_INLINE void copy_fields(const Plan& plan, Fields fields, Statistics<To>& to,
                              const Statistics<From>& from) {
  for_each_field(
      plan, fields,
      [](auto, auto& target, const auto& source) KLOSS_LAMBDA_INLINE {
        target = static_cast<std::remove_reference_t<decltype(target)>>(source);
      },
      to, from);
}

// Between teams and ranks, only the fields in use travel, as 32-bit words.

KLOSS_INLINE int word_count(const Plan& plan, Fields fields) {
  int count = 0;
  for_each_field(plan, fields, [&](auto) { ++count; });
  return count;
}

/// No field is encoded as this, so it can mark a word that is yet to be written.
inline constexpr std::uint32_t blank_word = 0xffffffffU;

template <class Word>
KLOSS_INLINE void encode(const Plan& plan, Fields fields, const Statistics<float>& statistics,
                         Word* words) {
  for_each_field(
      plan, fields,
      [&](auto, const auto& field) KLOSS_LAMBDA_INLINE {
        // The blank is a NaN, and so is the word below it.
        *words++ = Least{}(bit_cast<std::uint32_t>(field), blank_word - 1);
      },
      statistics);
}

/// Returns whether every word had been written.
template <class Word>
KLOSS_INLINE bool decode(const Plan& plan, Fields fields, const Word* words,
                         Statistics<float>& statistics) {
  bool complete = true;
  for_each_field(
      plan, fields,
      [&](auto, auto& field) KLOSS_LAMBDA_INLINE {
        const std::uint32_t word = *words++;
        complete &= word != blank_word;
        field = bit_cast<std::remove_reference_t<decltype(field)>>(word);
      },
      statistics);
  return complete;
}

}  // namespace kloss::detail
