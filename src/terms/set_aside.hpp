// The columns that the first round sets aside: the label and, if a top-k teacher has a class for
// its tail, the teacher's ids.
//
// A confident student puts nearly all of its probability on those columns. What it leaves for the
// others would be lost in a float32 sum of all columns, or underflow beside their maximum. So the
// sweeps reduce the other columns alone, with their own maximum, and `whole_row` merges in the
// rest.
#pragma once

#include "simd/storage.hpp"
#include "terms/online_softmax.hpp"

namespace kloss::detail {

/// A position in a row's chosen columns, which rise and end with `no_column`.
struct ChosenCursor {
  const int* place = nullptr;
  int column = no_column;  ///< the column at `place`

  /// Finds the first of `count` `columns` that is not below `column`. Each step loads eight at
  /// once, since a GPU may wait a microsecond for each load that depends on another.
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

/// Finds a row's set-aside columns in its chunks, which must come in rising order.
struct SetAside {
  int label = no_column;
  ChosenCursor ids{};

  template <class Lanes>
  KLOSS_INLINE typename Lanes::LaneSet lanes_in(const Chunk<Lanes>& chunk) {
    auto lanes = chunk.lane_of(label);
    if (const int end = chunk.column + Lanes::width; ids.place != nullptr && ids.column < end) {
      while (ids.column < chunk.column) ids.advance();
      for (ChosenCursor each = ids; each.column < end; each.advance())
        lanes |= chunk.lane_of(each.column);
    }
    return lanes;
  }

  template <class Lanes>
  KLOSS_INLINE void remove_from(Chunk<Lanes>& chunk) {
    if (const auto lanes = lanes_in(chunk); lanes != 0) {
      keep_branch();
      chunk.set_aside(lanes);
    }
  }
};

/// What a row's set-aside ids reduce to.
struct ListedColumns {
  Statistics<float> statistics;  ///< without the label
  bool has_label;
};

/// Merges the label's column into the statistics of the `others`, which carry the label's logits.
KLOSS_INLINE Statistics<float> with_label(const LossSpec& spec, const Statistics<float>& others,
                                          int label) {
  Statistics<float> row = others;
  const Chunk<Single> column[] = {{others.label_logit, others.teacher_label_logit, label, 0, 1}};
  Accumulator(spec, Fields::first_round, raise_maxima(spec, column, row)).add(column[0], row);
  // Multiply by the square root twice, since the factor may underflow where its product with the
  // sum does not.
  const float drop = MaxShift(spec.student, row.student_max).shifted(others.student_max);
  const float root = Math<float>::exp2(drop * (spec.student.bits / 2));
  row.off_label_sum = others.student_sum * root * root;
  return row;
}

/// A row's complete first round, from that of the columns that were not set aside.
/// `listed` is read only for a tail.
KLOSS_INLINE Statistics<float> whole_row(const LossSpec& spec, Statistics<float> others, int label,
                                         const ListedColumns* listed) {
  if (spec.sums_tail) {
    const Statistics<float> tail =
        spec.labels && !listed->has_label ? with_label(spec, others, label) : others;
    // The join would add 0 to the label's logit, and on the host that flushes a subnormal one.
    const float label_logit = others.label_logit;
    Merge<float>{spec, Fields::first_round}.join(others, listed->statistics);
    others.label_logit = label_logit;
    others.tail_max = tail.student_max;
    others.tail_sum = soft_sum(spec, tail);
  }
  return spec.labels ? with_label(spec, others, label) : others;
}

}  // namespace kloss::detail
