// The few compiled forms of each sweep.
//
// The formulas test every option at run time. A variant overwrites the options that it was chosen
// for with constants, and the compiler then removes those tests and the code behind them.
#pragma once

#include "sweep/block.hpp"

namespace kloss::detail {

template <class StudentType, bool kTeacher, bool kCommon>
struct Variant {
  using Student = StudentType;

  static KLOSS_INLINE Block narrow(Block block) {
    Plan& plan = block.plan;
    block.student.type = storage_type<Student>;
    // Only float32 logits, those of a linear source, have a gradient of another type.
    if constexpr (sizeof(Student) == 2) block.gradient.type = storage_type<Student>;
    if constexpr (!kTeacher) {
      plan.divergence = Divergence::none;
      plan.softened = false;
    }
    if constexpr (kCommon) {
      plan.student.curve = plan.teacher.curve = Curve::linear;
      plan.class_weights = nullptr;
      plan.argmax = false;
      block.teacher.type = storage_type<Student>;
      if constexpr (kTeacher) plan.smoothed = false;
    } else if (plan.student.curve != Curve::capped) {
      plan.student.curve = Curve::linear;
    }
    return block;
  }
};

inline bool is_common(const Block& block) {
  const Plan& plan = block.plan;
  if (plan.student.curve != Curve::linear || plan.argmax) return false;
  if (!plan.has_teacher()) return !plan.smoothed || plan.class_weights == nullptr;
  return plan.teacher.curve == Curve::linear && block.teacher.type == block.student.type &&
         !plan.smoothed;
}

/// Calls `use` with the variant that suits `block`. Without `kTuned`, half as many are compiled.
template <class Student, bool kTuned = true, class Use>
void with_variant(const Block& block, Use use) {
  const bool teacher = block.plan.has_teacher();
  if (kTuned && is_common(block)) {
    return teacher ? use(Variant<Student, true, kTuned>{}) : use(Variant<Student, false, kTuned>{});
  }
  return teacher ? use(Variant<Student, true, false>{}) : use(Variant<Student, false, false>{});
}

}  // namespace kloss::detail
