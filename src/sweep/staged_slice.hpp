// A CUDA team's slice of a row. It is copied to shared memory once, and every step reads it there.
#pragma once

#include "lanes/cuda_team.hpp"
#include "sweep/slice.hpp"
#include "terms/row.hpp"

namespace kloss::detail {

template <class Student>
class StagedSlice : Slice<Student> {
  using Base = Slice<Student>;
  using Base::begin_, Base::block_, Base::length_, Base::row_, Base::width;
  using Lanes = typename Base::Lanes;

 public:
  KLOSS_DEVICE_INLINE StagedSlice(CudaTeam& team, const Block& block, const Tiling& tiling,
                                  std::int64_t row, int index)
      : Base(block, tiling, row, index),
        team_(team),
        spec_(block.spec),
        student_(team.scratch(tiling.bytes())),
        teacher_(student_ + tiling.student_bytes) {}

  KLOSS_DEVICE_INLINE void start_loading() const {
    stage<Student>(block_.student, student_);
    if (!spec_.has_teacher()) return;
    with_storage(block_.teacher.type,
                 [&](auto type) { stage<decltype(type)>(block_.teacher, teacher_); });
  }

  KLOSS_DEVICE_INLINE void finish_loading() const {
    finish_copies();
    team_.barrier();
  }

  /// What the first round needs of the row's chosen columns, which is read while the slice loads.
  struct Chosen {
    const int* columns;
    int own;  ///< this thread's first
    ChosenCursor cursor;
  };

  template <bool kLifts>
  KLOSS_DEVICE_INLINE Chosen chosen(const RowTask& task) const {
    if (block_.chosen.count == 0) return {};
    const int* const columns = block_.chosen.of(task);
    return {columns, columns[Least{}(team_.rank(), block_.chosen.count)],
            kLifts ? ChosenCursor{} : Base::tail_cursor(task)};
  }

  /// Gives every thread the slice's first round, and picks its chosen logits.
  template <bool kLifts>
  KLOSS_DEVICE_INLINE Statistics<float> first_round(int label, const Chosen& chosen) const {
    Statistics<float> result = empty_statistics<float>(spec_);
    result.student_max = maximum<Student>(student_, spec_.student);
    if (spec_.has_teacher()) {
      result.teacher_max = with_storage(block_.teacher.type, [&](auto type) {
        return maximum<decltype(type)>(teacher_, spec_.teacher);
      });
    }
    const float label_logit = Base::holds(label) ? widen(logit(label)) : 0;
    fold(Fields::maxima, result);
    Statistics<float> sums;
    Accumulator accumulator(spec_, Fields::first_round, result, chosen.cursor);
    const bool lifts = kLifts && spec_.sums_tail;
    for (int entry = team_.rank(); entry < block_.chosen.count; entry += team_.size()) {
      const int column = entry == team_.rank() ? chosen.own : chosen.columns[entry];
      const int place = block_.place_of(column);
      if (!Base::holds(place)) continue;
      const float x = widen(logit(place));
      block_.chosen.logits[row_ * block_.chosen.count + entry] = x;
      if (!lifts) continue;
      accumulator.add_lifted(x, column, sums);
      logit(place) = Student(-infinity);
    }
    if (lifts) team_.barrier();
    accumulate(Fields::first_round, accumulator, sums, result);
    result.label_logit = label_logit;
    return result;
  }

  /// Given the row's first round, gives every thread the slice's second.
  KLOSS_DEVICE_INLINE void second_round(Statistics<float>& statistics) const {
    accumulate(Fields::second_round, {spec_, Fields::second_round, statistics, {}}, {}, statistics);
  }

  KLOSS_DEVICE_INLINE void fold(Fields fields, Statistics<float>& statistics) const {
    team_.fold([&](auto combine) { for_each_field(spec_, fields, combine, statistics); });
  }

  KLOSS_DEVICE_INLINE void write_gradient(const RowGradient& gradient, int label) const {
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

  KLOSS_DEVICE_INLINE void write_zeros() const {
    const auto zeros = [](int /*offset*/) { return Lanes(0); };
    if (!block_.accumulate) write(no_column, zeros, zeros);
  }

 private:
  KLOSS_DEVICE_INLINE Student& logit(int column) const {
    return reinterpret_cast<Student*>(student_)[column - begin_];
  }

  /// Adds the slice to `sums`, and replaces those of `round` in `statistics` by the team's.
  KLOSS_DEVICE_INLINE void accumulate(Fields round, Accumulator accumulator, Statistics<float> sums,
                                      Statistics<float>& statistics) const {
    for_each_chunk<width, chunks_unrolled>(
        0, length_, [&](int offset) { accumulator.add(load(offset), sums); });
    copy_fields(spec_, sums_of(round), statistics, sums);
    fold(sums_of(round), statistics);
  }

  template <int kStep, int kUnroll, class Visit>
  KLOSS_DEVICE_INLINE void for_each_chunk(int first, int end, Visit visit) const {
    KLOSS_UNROLL_BY_TEMPLATE_ARGUMENT
    for (int offset = first + team_.rank() * kStep; offset < end; offset += team_.size() * kStep) {
      visit(offset);
    }
  }

  /// Calls `inner` for each chunk that is all columns, if memory is `aligned` for wide accesses,
  /// and `odd` for the others. The one at `marked` gets both. So the hot loop has no special cases.
  template <int kStep, int kUnroll, class Inner, class Odd>
  KLOSS_DEVICE_INLINE void split_chunks(bool aligned, int marked, Inner inner, Odd odd) const {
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
  KLOSS_DEVICE_INLINE void stage(const Matrix& matrix, char* scratch) const {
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
  KLOSS_DEVICE_INLINE float maximum(const char* scratch, const LogitMap& map) const {
    constexpr int step = wide_bytes / sizeof(T);
    Stored<T, step> best = pack<T>(Pack<float, step>(-infinity));
    for_each_chunk<step, 4>(0, length_, [&](int offset) {
      best = greater(load_wide<T, step>(scratch + offset * sizeof(T)), best);
    });
    return Math<float>::at_least(unpack(best).greatest(), map.floor);
  }

  KLOSS_DEVICE_INLINE Chunk<Lanes> load(int offset) const {
    const int column = begin_ + offset;
    Chunk<Lanes> chunk{unpack(load_wide<Student, width>(student_ + offset * sizeof(Student))), 0,
                       block_.first_column + column, -column, block_.columns - column};
    if (spec_.has_teacher()) {
      chunk.teacher = with_storage(block_.teacher.type, [&](auto type) {
        return unpack(load_wide<decltype(type), width>(teacher_ + offset * sizeof(type)));
      });
    }
    return chunk;
  }

  /// `inner` gives the values of any whole chunk but the `marked` one, and `any` those of any
  /// chunk.
  template <class Inner, class Any>
  KLOSS_DEVICE_INLINE void write(int marked, Inner inner, Any any) const {
    split_chunks<width, chunks_unrolled>(
        Base::is_gradient_aligned(), marked,
        [&](int offset) {
          const Lanes gradient = inner(offset);
          if (offset != marked) Base::store_whole(offset, gradient);
        },
        [&](int offset) { Base::store_singly(offset, any(offset)); });
  }

  CudaTeam& team_;
  const LossSpec& spec_;
  char* student_;
  char* teacher_;
};

}  // namespace kloss::detail
