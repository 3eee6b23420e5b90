// The online softmax, with every term's sums: chunks add to statistics that are relative to a
// running maximum, and two runs of columns merge.
#pragma once

#include "terms/divergences.hpp"
#include "terms/entropy.hpp"
#include "terms/labels.hpp"
#include "terms/moments.hpp"

namespace kloss::detail {

/// Subtracts one pair of maxima, the student's and the teacher's.
class Shifter {
 public:
  template <class Sum>
  KLOSS_INLINE Shifter(const LossSpec& spec, const Statistics<Sum>& maxima)
      : spec_(spec),
        student_(spec.student, maxima.student_max),
        teacher_(spec.teacher, maxima.teacher_max) {}

  template <class Lanes>
  KLOSS_INLINE Shifted<Lanes> shift(const Chunk<Lanes>& chunk) const {
    const Point<Lanes> student = student_.at(chunk.student, chunk.student_origin);
    Shifted<Lanes> result;
    result.student = columns_only(spec_.student, chunk, student.shifted);
    result.slope = student.slope;
    result.exp = exp2(result.student * spec_.student.bits);
    result.soft_exp = result.exp;
    if (spec_.softened) result.soft_exp = exp2(result.student * spec_.soft_bits);
    result.teacher = 0;
    result.teacher_is_overwritten = chunk.teacher_is_overwritten;
    if (chunk.teacher_is_overwritten) {
      result.teacher = chunk.teacher;
    } else if (spec_.has_teacher()) {
      const Point<Lanes> teacher = teacher_.at(chunk.teacher, chunk.teacher_origin);
      result.teacher = columns_only(spec_.teacher, chunk, teacher.shifted);
    }
    return result;
  }

  /// How the sums of `part` change when these maxima replace its own.
  template <class Sum>
  KLOSS_INLINE Rescaling<Sum> rescaling(const Statistics<Sum>& part) const {
    Rescaling<Sum> by{};
    by.student = student_.shifted(part.student_max);
    by.exp = power(by.student * spec_.student.bits);
    by.soft_exp = spec_.softened ? power(by.student * spec_.soft_bits) : by.exp;
    if (spec_.has_teacher()) {
      by.teacher = teacher_.shifted(part.teacher_max);
      by.teacher_exp = power(by.teacher * spec_.teacher.bits);
    }
    return by;
  }

 private:
  /// Only a linear curve takes the -inf of an unused lane to -inf by itself.
  template <class Lanes>
  static KLOSS_INLINE Lanes columns_only(const LogitMap& map, const Chunk<Lanes>& chunk,
                                         const Lanes& shifted) {
    if (map.curve == Curve::linear || chunk.whole()) return shifted;
    return chunk.keep(shifted, -infinity);
  }

  static KLOSS_INLINE float power(float x) { return Math<float>::exp2(x); }
  static KLOSS_INLINE double power(double x) { return ::exp2(x); }

  const LossSpec& spec_;
  MaxShift student_;
  MaxShift teacher_;
};

/// Lowers `argmax` to the chunk's first column that holds `max`, if it has one.
template <class Lanes>
KLOSS_INLINE void find_argmax(const Chunk<Lanes>& chunk, float max, int& argmax) {
  if (chunk.column >= argmax) return;
  const float lane = -if_equal(chunk.student, max, 0 - Lanes::lane_numbers(), -infinity).greatest();
  if (lane < infinity) argmax = Least{}(argmax, chunk.column + static_cast<int>(lane));
}

/// Adds chunks to the sums of one round. In the first round, `known` holds maxima at least as high
/// as the chunks'. In the second, it holds the whole row's first round. The schedule reads the
/// label's logit itself.
class Accumulator {
 public:
  KLOSS_INLINE Accumulator(const LossSpec& spec, Fields round, const Statistics<float>& known)
      : spec_(spec), shifter_(spec, known), round_(round), max_(known.student_max) {
    if (round != Fields::second_round) return;
    with_divergence(spec, [&]<class Term>(Term) KLOSS_LAMBDA_INLINE {
      if constexpr (Term::second_round) divergence_ = Term::coefficients(spec, known, 0);
    });
  }

  template <class Lanes, class Sum>
  KLOSS_INLINE Shifted<Lanes> add(const Chunk<Lanes>& chunk, Statistics<Sum>& sums) const {
    Shifted<Lanes> shifted = shifter_.shift(chunk);
    if (round_ == Fields::second_round) {
      with_divergence(spec_, [&]<class Term>(Term) KLOSS_LAMBDA_INLINE {
        if constexpr (Term::second_round) Term::add(spec_, divergence_, shifted, sums);
      });
      return shifted;
    }
    sums.student_sum += shifted.exp.fold();
    if (spec_.softened) sums.soft_sum += shifted.soft_exp.fold();
    if (spec_.has_teacher()) {
      const Lanes teacher = teacher_exp(spec_, shifted);
      sums.teacher_sum += teacher.fold();
      with_divergence(spec_, [&]<class Term>(Term) KLOSS_LAMBDA_INLINE {
        if constexpr (!Term::second_round) Term::add(spec_, shifted, teacher, sums);
      });
    }
    LabelTerms::add(spec_, chunk, shifted, sums);
    EntropyTerm::add(spec_, shifted, sums);
    Moments::add(spec_, chunk, shifted, sums);
    if (spec_.argmax) find_argmax(chunk, max_, sums.argmax);
    return shifted;
  }

 private:
  const LossSpec& spec_;
  Shifter shifter_;
  DivergenceCoefficients divergence_;
  Fields round_;
  float max_;
};

/// Rescales `part` to the maxima of `whole`, which are no lower than its own. Parts with the same
/// maxima can be joined field by field.
template <class Sum, class Other>
KLOSS_INLINE void rescale_sums(const LossSpec& spec, const Statistics<Other>& whole,
                               Statistics<Sum>& part) {
  const Rescaling<Sum> by = Shifter(spec, whole).rescaling(part);
  LabelTerms::rescale_sums(spec, by, part);
  EntropyTerm::rescale_sums(spec, by, part);
  Moments::rescale_sums(by, part);
  with_divergence(spec, [&]<class Term>(Term) KLOSS_LAMBDA_INLINE {
    if constexpr (!Term::second_round) Term::rescale_sums(spec, by, part);
  });
  part.student_sum *= by.exp;
  part.soft_sum *= by.soft_exp;
  part.teacher_sum *= by.teacher_exp;
  if (part.student_max < whole.student_max) part.argmax = no_column;
  part.student_max = whole.student_max;
  part.teacher_max = whole.teacher_max;
}

/// Rescales `running` to `maxima`, if either of those is higher than its own.
template <class Sum>
KLOSS_INLINE void raise_maxima(const LossSpec& spec, const Statistics<float>& maxima,
                               Statistics<Sum>& running) {
  if (running.student_max < maxima.student_max ||
      (spec.has_teacher() && running.teacher_max < maxima.teacher_max)) {
    rescale_sums(spec, maxima, running);
  }
}

/// Raises the maxima of `running` to cover `chunks`, and returns them.
template <class Lanes, int kCount, class Sum>
KLOSS_INLINE Statistics<float> raise_maxima(const LossSpec& spec,
                                            const Chunk<Lanes> (&chunks)[kCount],
                                            Statistics<Sum>& running) {
  Lanes student = running.student_max;
  Lanes teacher = running.teacher_max;
  KLOSS_UNROLL
  for (int i = 0; i < kCount; ++i) {
    student = at_least(chunks[i].student, student);
    if (spec.has_teacher()) teacher = at_least(chunks[i].teacher, teacher);
  }
  const Statistics<float> maxima{student.greatest(), teacher.greatest()};
  raise_maxima(spec, maxima, running);
  return maxima;
}

template <class Sum, class Other>
KLOSS_INLINE void join_fields(const LossSpec& spec, Fields fields, Statistics<Sum>& into,
                              const Statistics<Other>& part) {
  for_each_field(
      spec, fields,
      [](auto join, auto& a, const auto& b) KLOSS_LAMBDA_INLINE {
        a = join(a, static_cast<std::remove_reference_t<decltype(a)>>(b));
      },
      into, part);
}

/// The reduction of one round, over threads, slices, blocks and ranks. In double, any number of
/// joins is accurate.
template <class Sum>
struct Merge {
  const LossSpec& spec;
  Fields round;

  KLOSS_INLINE Statistics<Sum> identity() const { return empty_statistics<Sum>(spec); }

  template <class Other>
  KLOSS_INLINE void join(Statistics<Sum>& into, Statistics<Other> part) const {
    if (round == Fields::first_round) {
      Statistics<float> maxima{part.student_max, part.teacher_max};
      join_fields(spec, Fields::maxima, maxima, into);
      raise_maxima(spec, maxima, into);
      raise_maxima(spec, maxima, part);
    }
    join_fields(spec, round, into, part);
  }
};

}  // namespace kloss::detail
