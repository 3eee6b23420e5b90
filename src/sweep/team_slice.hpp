// One team's slice of a row. It is copied to the team's scratch once, and every step reads it there.
#pragma once

#include "lanes/team.hpp"
#include "lanes/wide.hpp"
#include "sweep/tiling.hpp"
#include "terms/objective.hpp"

namespace kloss::detail {

template <class Space, class Student>
class TeamSlice {
 public:
  KLOSS_INLINE TeamSlice(Team<Space>& team, const Block& block, const Tiling& tiling,
                         std::int64_t row, int slice)
      : team_(team), block_(block), plan_(block.plan), row_(row) {
    const auto address = reinterpret_cast<std::uintptr_t>(block.student.at(row));
    begin_ = slice * tiling.columns - static_cast<int>(address % wide_bytes / sizeof(Student));
    length_ = Least{}(tiling.columns, (block.width - begin_ + slice_granule - 1) & -slice_granule);
    student_ = team.scratch(tiling.student_bytes + tiling.teacher_bytes);
    teacher_ = student_ + tiling.student_bytes;
  }

  KLOSS_INLINE void start_loading() const {
    stage<Student>(block_.student, student_);
    if (!plan_.has_teacher()) return;
    with_storage(block_.teacher.type,
                 [&](auto type) { stage<decltype(type)>(block_.teacher, teacher_); });
  }

  KLOSS_INLINE void finish_loading() const {
    finish_copies();
    team_.barrier();
  }

  /// Finishes loading, and gives every thread the slice's first round.
  KLOSS_INLINE Statistics<float> softmax_round(int label) const {
    finish_copies();
    Statistics<float> result = empty_statistics<float>(plan_);
    result.student_peak = peak<Student>(student_, plan_.student);
    if (plan_.has_teacher()) {
      result.teacher_peak = with_storage(block_.teacher.type, [&](auto type) {
        return peak<decltype(type)>(teacher_, plan_.teacher);
      });
    }
    fold(Fields::peaks, result);
    tally(Fields::softmax, label, result);
    return result;
  }

  /// Replaces the sums of `round` in `statistics` by the slice's own, on every thread.
  KLOSS_INLINE void tally(Fields round, int label, Statistics<float>& statistics) const {
    // A host team is one thread, whose sum is too long for a float.
    Statistics<std::conditional_t<is_host<Space>, double, float>> sums;
    const Tally tally(plan_, round, statistics, label);
    for_each_chunk([&](int offset) { tally.add(load(offset), sums); });
    copy_fields(plan_, sums_of(round), statistics, sums);
    fold(sums_of(round), statistics);
  }

  KLOSS_INLINE void fold(Fields fields, Statistics<float>& statistics) const {
    team_.fold([&](auto combine) { for_each_field(plan_, fields, combine, statistics); });
  }

  KLOSS_INLINE void write_gradient(const RowGradient& gradient) const {
    write([&](int offset) { return gradient.at(load(offset)); });
  }

  KLOSS_INLINE void write_zeros() const {
    if (!block_.accumulate) write([](int /*offset*/) { return Lanes(0); });
  }

 private:
  static constexpr int width = wide_bytes / sizeof(Student);
  using Lanes = Pack<float, width>;

  /// Offsets count columns from the slice's first.
  template <int kStep = width, class Visit>
  KLOSS_INLINE void for_each_chunk(Visit visit) const {
    KLOSS_NO_UNROLL
    for (int offset = team_.rank() * kStep; offset < length_; offset += team_.size() * kStep) {
      visit(offset);
    }
  }

  /// Copies the slice of `matrix`, with -inf wherever there is no column of the vocabulary.
  template <class T>
  KLOSS_INLINE void stage(const Matrix& matrix, char* scratch) const {
    constexpr int step = wide_bytes / sizeof(T);
    const T* source = static_cast<const T*>(matrix.data) + row_ * matrix.pitch + begin_;
    T* target = reinterpret_cast<T*>(scratch);
    const int first = -begin_;
    const int last = block_.columns - begin_;
    const int last_wide = is_wide_aligned(source) ? last - step : -1;
    for_each_chunk<step>([&](int offset) {
      if (offset >= first && offset <= last_wide) {
        start_copy(target + offset, source + offset);
      } else {
        KLOSS_UNROLL
        for (int i = offset; i < offset + step; ++i) {
          target[i] = i >= first && i < last ? source[i] : T(-infinity);
        }
      }
    });
  }

  /// Each thread looks at what it staged itself, so no barrier comes first.
  template <class T>
  KLOSS_INLINE float peak(const char* scratch, const Mapping& mapping) const {
    constexpr int step = wide_bytes / sizeof(T);
    Stored<T, step> best = pack<T>(Pack<float, step>(-infinity));
    for_each_chunk<step>([&](int offset) {
      best = greater(load_wide<T, step>(scratch + offset * sizeof(T)), best);
    });
    return Math<float>::at_least(unpack(best).greatest(), mapping.floor);
  }

  KLOSS_INLINE Chunk<Lanes> load(int offset) const {
    const int column = begin_ + offset;
    Chunk<Lanes> chunk{unpack(load_wide<Student, width>(student_ + offset * sizeof(Student))), 0,
                       block_.first_column + column, -column, block_.columns - column};
    if (plan_.has_teacher()) {
      chunk.teacher = with_storage(block_.teacher.type, [&](auto type) {
        return unpack(load_wide<decltype(type), width>(teacher_ + offset * sizeof(type)));
      });
    }
    return chunk;
  }

  template <class Values>
  KLOSS_INLINE void write(Values values) const {
    char* const target = block_.gradient.at(row_, begin_);
    const int size = size_of(block_.gradient.type);
    const bool aligned = reinterpret_cast<std::uintptr_t>(target) % (width * size) == 0;
    const int last_wide = aligned ? block_.columns - begin_ - width : -1;
    for_each_chunk([&](int offset) {
      const Lanes gradient = values(offset);
      with_storage(block_.gradient.type, [&](auto type) {
        using T = decltype(type);
        T* const first = reinterpret_cast<T*>(target) + offset;
        if (offset >= -begin_ && offset <= last_wide) {
          store_wide(first, pack<T>(block_.accumulate
                                        ? gradient + unpack(load_wide<T, width>(first))
                                        : gradient));
        } else {
          write_singly(first, begin_ + offset, gradient);
        }
      });
    });
  }

  /// For the ends of a row, its padding, and a gradient that is aligned unlike its logits.
  template <class T>
  KLOSS_INLINE void write_singly(T* target, int column, const Lanes& gradient) const {
    const int end = block_.accumulate ? block_.columns : block_.width;
    KLOSS_UNROLL
    for (int lane = 0; lane < width; ++lane) {
      if (column + lane < 0 || column + lane >= end) continue;
      float value = column + lane < block_.columns ? gradient.part[lane] : 0;
      if (block_.accumulate) value += widen(target[lane]);
      target[lane] = narrow<T>(value);
    }
  }

  Team<Space>& team_;
  const Block& block_;
  const Plan& plan_;
  std::int64_t row_;
  int begin_;   ///< the first column, which is negative if the row starts off a 16-byte boundary
  int length_;  ///< columns, padding included, in whole granules
  char* student_;
  char* teacher_;
};

}  // namespace kloss::detail
