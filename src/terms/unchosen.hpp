// What a teacher that lists a few columns asks of a sweep: the student's probability on all the
// other columns, and their gradient. The listed ones are written afterwards; see top_k_teacher.hpp.
#pragma once

#include "lanes/storage.hpp"
#include "terms/chunk.hpp"

namespace kloss::detail {

/// A place among a row's chosen columns. They rise, and end with `no_column`.
struct ChosenCursor {
  const int* place = nullptr;
  int column = no_column;  ///< what is there

  /// At the first of the `count` in `columns` that is not below `column`. Each step reads several
  /// at once, since a device may wait a microsecond for each read that depends on another.
  static KLOSS_INLINE ChosenCursor find(const int* columns, int count, int column) {
    constexpr int ways = 8;
    while (count > 0) {
      const int step = divide_up(count, ways);
      int below = 0;
      KLOSS_UNROLL
      for (int way = 1; way <= ways; ++way)
        below += columns[Least{}(way * step - 1, count)] < column ? step : 0;
      columns += below;
      count = Least{}(step - 1, count - below);
    }
    return {columns, *columns};
  }

  KLOSS_INLINE void advance() { column = *++place; }
};

/// The gradient of an unchosen column is q (whole + tail / (1 - Q)).
struct UnchosenFactors {
  float whole = 0;
  float tail = 0;
};

class UnchosenTerm {
 public:
  /// A lower 1 - Q counts as this, so that a float holds it and its inverse.
  static constexpr float least_tail = 1e-30F;

  /// Summed column by column, since 1 - Q would be all rounding when Q is near 1. No chunk may
  /// start before an earlier one of the same cursor.
  template <class Lanes, class Sum>
  static KLOSS_INLINE void add(const LossSpec& spec, ChosenCursor& chosen,
                               const Chunk<Lanes>& chunk, const Shifted<Lanes>& shifted,
                               Statistics<Sum>& sums) {
    if (!spec.sums_tail) return;
    Lanes exp = shifted.soft_exp;
    if (const int end = chunk.column + Lanes::width;
        chosen.place != nullptr && chosen.column < end) {
      while (chosen.column < chunk.column) chosen.advance();
      for (ChosenCursor each = chosen; each.column < end; each.advance()) {
        const auto lane = static_cast<float>(each.column - chunk.column);
        exp = if_equal(Lanes::lane_numbers(), lane, 0, exp);
      }
    }
    sums.tail_sum += exp.fold();
  }

  /// 1 - Q, times the student's sum.
  static KLOSS_INLINE float floored_tail(const LossSpec& spec, const Statistics<float>& row) {
    return Greatest{}(row.tail_sum, least_tail * soft_sum(spec, row));
  }

  KLOSS_INLINE UnchosenTerm(const LossSpec& spec, const Statistics<float>& row,
                            const UnchosenFactors& factors, float factor) {
    if (!spec.has_top_k() || factor == 0) return;
    whole_ = factor * factors.whole * inverse(soft_sum(spec, row));
    if (!spec.sums_tail) return;
    tail_ = factor * factors.tail;
    inverse_tail_ = inverse(floored_tail(spec, row));
  }

  /// The factors of the tail stay apart, since their product may overflow.
  template <class Lanes>
  KLOSS_INLINE void add_gradient(const LossSpec& spec, const Shifted<Lanes>& shifted,
                                 Lanes& gradient) const {
    if (!spec.has_top_k()) return;
    gradient = gradient + shifted.soft_exp * whole_ + shifted.soft_exp * inverse_tail_ * tail_;
  }

  KLOSS_INLINE float exp_factor() const { return whole_ + inverse_tail_ * tail_; }

  KLOSS_INLINE float bound() const { return fabsf(whole_) + fabsf(tail_); }

 private:
  float whole_ = 0;
  float tail_ = 0;
  float inverse_tail_ = 0;
};

}  // namespace kloss::detail
