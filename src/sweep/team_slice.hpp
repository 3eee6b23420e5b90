// One team's slice of a row. It is copied to the team's scratch once, and every step reads it
// there.
#pragma once

#include "lanes/team.hpp"
#include "lanes/wide.hpp"
#include "sweep/tiling.hpp"
#include "terms/objective.hpp"

namespace kloss::detail {

/// Offsets count columns from the slice's first.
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

  /// Gives every thread the slice's first round.
  KLOSS_INLINE Statistics<float> softmax_round(int label) const {
    Statistics<float> result = empty_statistics<float>(plan_);
    result.student_peak = peak<Student>(student_, plan_.student);
    if (plan_.has_teacher()) {
      result.teacher_peak = with_storage(block_.teacher.type, [&](auto type) {
        return peak<decltype(type)>(teacher_, plan_.teacher);
      });
    }
    fold(Fields::peaks, result);
    tally(Fields::softmax, result);
    if (label >= begin_ && label - begin_ < length_) {
      result.label_logit = widen(reinterpret_cast<const Student*>(student_)[label - begin_]);
    }
    return result;
  }

  /// Replaces the sums of `round` in `statistics` by the slice's own, on every thread.
  KLOSS_INLINE void tally(Fields round, Statistics<float>& statistics) const {
    // A host team is one thread, whose sum is too long for a float.
    Statistics<std::conditional_t<is_host<Space>, double, float>> sums;
    const Tally tally(plan_, round, statistics);
    for_each_chunk<width, chunks_unrolled>(0, length_,
                                           [&](int offset) { tally.add(load(offset), sums); });
    copy_fields(plan_, sums_of(round), statistics, sums);
    fold(sums_of(round), statistics);
  }

  KLOSS_INLINE void fold(Fields fields, Statistics<float>& statistics) const {
    team_.fold([&](auto combine) { for_each_field(plan_, fields, combine, statistics); });
  }

  KLOSS_INLINE void write_gradient(const RowGradient& gradient, int label) const {
    const auto inner = [&](int offset) {
      Chunk<Lanes> chunk = load(offset);
      chunk.first = 0;
      chunk.last = width;
      return gradient.at(chunk);
    };
    const auto any = [&](int offset) {
      Chunk<Lanes> chunk = load(offset);
      chunk.label_lane = label - begin_ - offset;
      return gradient.at(chunk);
    };
    write((label - begin_) & -width, inner, any);
  }

  KLOSS_INLINE void write_zeros() const {
    const auto zeros = [](int /*offset*/) { return Lanes(0); };
    if (!block_.accumulate) write(no_column, zeros, zeros);
  }

 private:
  static constexpr int width = wide_bytes / sizeof(Student);
  using Lanes = Pack<float, width>;

  template <int kStep, int kUnroll, class Visit>
  KLOSS_INLINE void for_each_chunk(int first, int end, Visit visit) const {
    KLOSS_UNROLL_BY_TEMPLATE_ARGUMENT
    for (int offset = first + team_.rank() * kStep; offset < end; offset += team_.size() * kStep) {
      visit(offset);
    }
  }

  /// Calls `inner` for each chunk that is all columns, if memory is `aligned` for wide accesses,
  /// and `odd` for the others. The one at `marked` gets both. So the hot loop has no special cases.
  template <int kStep, int kUnroll, class Inner, class Odd>
  KLOSS_INLINE void split_chunks(bool aligned, int marked, Inner inner, Odd odd) const {
    const int first = begin_ < 0 ? kStep : 0;
    const int whole = Least{}(length_, (block_.columns - begin_) & -kStep);
    const int end = aligned ? Greatest{}(first, whole) : first;
    for_each_chunk<kStep, kUnroll>(first, end, inner);
    // The two places before `end` stand for the first chunk and the marked one.
    for_each_chunk<kStep, 1>(end - 2 * kStep, Greatest{}(end, length_), [&](int offset) {
      if (offset == end - kStep) {
        if (marked < first || marked >= end) return;
        offset = marked;
      } else if (offset < end) {
        if (first == 0) return;
        offset = 0;
      }
      odd(offset);
    });
  }

  /// Copies the slice of `matrix`, with -inf wherever there is no column of the vocabulary.
  template <class T>
  KLOSS_INLINE void stage(const Matrix& matrix, char* scratch) const {
    constexpr int step = wide_bytes / sizeof(T);
    const T* source = static_cast<const T*>(matrix.data) + row_ * matrix.pitch + begin_;
    T* target = reinterpret_cast<T*>(scratch);
    const auto singly = [&](int offset) {
      KLOSS_UNROLL
      for (int i = 0; i < step; ++i) {
        const int column = begin_ + offset + i;
        target[offset + i] =
            column >= 0 && column < block_.columns ? source[offset + i] : T(-infinity);
      }
    };
    // A float32 teacher's chunks are half as long as a 16-bit student's, whose first may start two
    // of them early.
    split_chunks<step, 4>(
        is_wide_aligned(source), no_column,
        [&](int offset) {
          if (step < width && offset + begin_ < 0) return singly(offset);
          start_copy(target + offset, source + offset);
        },
        singly);
  }

  template <class T>
  KLOSS_INLINE float peak(const char* scratch, const Mapping& mapping) const {
    constexpr int step = wide_bytes / sizeof(T);
    Stored<T, step> best = pack<T>(Pack<float, step>(-infinity));
    for_each_chunk<step, 4>(0, length_, [&](int offset) {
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

  /// `inner` gives the values of any whole chunk but the `marked` one, and `any` those of any
  /// chunk.
  template <class Inner, class Any>
  KLOSS_INLINE void write(int marked, Inner inner, Any any) const {
    char* const target = block_.gradient.at(row_, begin_);
    const auto store = [&](int offset, const Lanes& gradient, auto how) {
      with_storage(block_.gradient.type, [&](auto type) {
        how(reinterpret_cast<decltype(type)*>(target) + offset, gradient);
      });
    };
    const int chunk_bytes = width * size_of(block_.gradient.type);
    split_chunks<width, chunks_unrolled>(
        (reinterpret_cast<std::uintptr_t>(target) & (chunk_bytes - 1)) == 0, marked,
        [&](int offset) {
          store(offset, inner(offset), [&](auto* first, const Lanes& gradient) {
            if (offset != marked) write_wide(first, gradient);
          });
        },
        [&](int offset) {
          store(offset, any(offset), [&](auto* first, const Lanes& gradient) {
            write_singly(first, begin_ + offset, gradient);
          });
        });
  }

  template <class T>
  KLOSS_INLINE void write_wide(T* target, Lanes gradient) const {
    if (block_.accumulate) gradient = gradient + unpack(load_wide<T, width>(target));
    store_wide(target, pack<T>(gradient));
  }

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
