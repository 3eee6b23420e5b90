// A CUDA team's slice of a row. It is copied to shared memory once, and every step reads it there.
#pragma once

#include "backend/cuda/copies.hpp"
#include "rows/slice.hpp"
#include "sweep/variant.hpp"
#include "terms/row.hpp"

namespace kloss::detail {

/// Some fields of `statistics`, in the form that CudaTeam's functions take.
KLOSS_DEVICE_INLINE auto fields_of(const LossSpec& spec, Fields fields,
                                   Statistics<float>& statistics) {
  return [&, fields](auto visit) { for_each_field(spec, fields, visit, statistics); };
}

template <class Variant>
class StagedSlice : Slice<typename Variant::Student> {
  using Student = typename Variant::Student;
  using Base = Slice<Student>;
  using Base::begin_, Base::block_, Base::length_, Base::row_, Base::width;
  using Lanes = typename Base::Lanes;

 public:
  KLOSS_DEVICE_INLINE StagedSlice(CudaTeam& team, const Block& block, const Slicing& slicing,
                                  std::int64_t row, int index)
      : Base(block, slicing, row, index),
        team_(team),
        spec_(block.spec),
        student_(CudaTeam::scratch()),
        teacher_(student_ + slicing.student_bytes),
        student_origins_(has_distances ? row_of(block.student_origins) : nullptr),
        teacher_origins_(teacher_has_distances() ? row_of(block.teacher_origins) : nullptr) {}

  KLOSS_DEVICE_INLINE void start_loading(const TeamCopies& copies) const {
    stage<Student>(copies, block_.student.at(row_), student_);
    if (!spec_.has_teacher()) return;
    with_storage(block_.teacher.type, [&](auto type) {
      stage<decltype(type)>(copies, block_.teacher.at(block_.teacher_row(row_)), teacher_);
    });
  }

  /// What the first round needs to know of the row's chosen columns. It is read during the copy.
  struct Chosen {
    const int* columns;
    int own;  ///< the first column that this thread gathers
    ChosenCursor cursor;
  };

  KLOSS_DEVICE_INLINE Chosen chosen(const RowTask& task) const {
    if (block_.chosen.count == 0) return {};
    const int* const columns = block_.chosen.of(task);
    return {columns, columns[Least{}(CudaTeam::rank(), block_.chosen.count)],
            Variant::needs_holes ? Base::set_aside(task).ids : ChosenCursor{}};
  }

  /// This thread's share of a bound on the maximum, for each model that holds distances. The runs'
  /// origins give the bound, so it can be read during the copy. The bound may come from the label
  /// or from the next slice: any nearby bound serves the divergence, and the student's own terms
  /// come from the producer.
  KLOSS_DEVICE_INLINE Statistics<float> bounds_of_distances() const {
    Statistics<float> bounds = empty_statistics<float>(spec_);
    if constexpr (has_distances) {
      const auto raise = [](float& bound, float origin) {
        bound = Math<float>::at_least(origin + RunOrigins::depth, bound);
      };
      KLOSS_DO_NOT_UNROLL
      for (unsigned run = run_of(0) + CudaTeam::rank(); run <= run_of(length_ - 1);
           run += CudaTeam::size()) {
        raise(bounds.student_max, student_origins_[run]);
        if (teacher_has_distances()) raise(bounds.teacher_max, teacher_origins_[run]);
      }
    }
    return bounds;
  }

  /// Gives every thread the slice's first round, and gathers its chosen logits. The set-aside
  /// columns hold -inf meanwhile. Only the label's is restored: a ScatterJob overwrites the ids'
  /// gradient.
  KLOSS_DEVICE_INLINE Statistics<float> first_round(const RowTask& task, const Chosen& chosen,
                                                    const Statistics<float>& bounds) const {
    const int label = block_.label_column(task);
    const bool has_label = Base::holds(label);
    // One thread reads the label's chunk in each loop below. If that thread also replaces and
    // restores the label's column, it needs no barrier.
    const bool owns_label =
        has_label && ((label - begin_) / width & (CudaTeam::size() - 1)) == CudaTeam::rank();
    if (!spec_.sums_tail && block_.chosen.count > 0) {
      for_each_chosen(chosen, [&](int entry, int column) {
        block_.chosen.logits[row_ * block_.chosen.count + entry] = widen(logit(column));
      });
      if (has_label) CudaTeam::barrier();
    }
    LabelValues at_label{-infinity, -infinity};
    if (owns_label) at_label = exchange(label, at_label);
    if (spec_.sums_tail) {
      for_each_chosen(chosen, [&](int /*entry*/, int column) {
        if (column != label) logit(column) = Student(-infinity);
      });
    }
    // If the teacher's elements have another size, `maximum` gives the label's chunk to another
    // thread, which must see the -inf.
    const bool shares_label =
        spec_.has_teacher() && size_of(block_.teacher.type) != sizeof(Student);
    if (spec_.sums_tail || (has_label && shares_label)) CudaTeam::barrier();

    Statistics<float> result = bounds;
    if (!has_distances) result.student_max = maximum<Student>(student_, spec_.student);
    if (spec_.has_teacher() && !teacher_has_distances()) {
      result.teacher_max = with_storage(block_.teacher.type, [&](auto type) {
        return maximum<decltype(type)>(teacher_, spec_.teacher);
      });
    }
    team_.fold(fields_of(spec_, Fields::maxima, result));
    Statistics<float> sums =
        own_sums(Fields::first_round, {task.label.column, chosen.cursor}, result);
    if (owns_label) {
      exchange(label, at_label);
      sums.label_logit = block_.student_origins.logits(row_, label, at_label.student);
      sums.teacher_label_logit = block_.teacher_origins.logits(row_, label, at_label.teacher);
    }
    // The fold's barrier shows the restored column to the other threads.
    fold_sums(Fields::first_round, sums, result);
    return result;
  }

  /// Given the row's first round, gives every thread the slice's second round.
  KLOSS_DEVICE_INLINE void second_round(Statistics<float>& statistics) const {
    fold_sums(Fields::second_round, own_sums(Fields::second_round, {}, statistics), statistics);
  }

  KLOSS_DEVICE_INLINE void write_gradient(const RowGradient& gradient, int label) const {
    const auto plain = [&](int offset) {
      Chunk<Lanes> chunk = load(offset, Variant::overwrites_teacher);
      chunk.first = 0;
      chunk.last = width;
      return gradient.at(chunk);
    };
    const auto any = [&](int offset) {
      Chunk<Lanes> chunk = load(offset, Variant::overwrites_teacher);
      chunk.label_lane = label - begin_ - offset;
      return gradient.at(chunk);
    };
    write((label - begin_) & -width, plain, any);
  }

  KLOSS_DEVICE_INLINE void write_zeros() const {
    const auto zeros = [](int /*offset*/) { return Lanes(0); };
    if (!block_.accumulate) write(no_column, zeros, zeros);
  }

 private:
  static constexpr bool has_distances = Variant::serves(feature::distances);
  /// Only the shortest loops gain from being unrolled: longer code is slower to fetch.
  static constexpr int unroll = Variant::is_minimal ? 2 : 1;

  KLOSS_DEVICE_INLINE bool teacher_has_distances() const {
    return has_distances &&
           (!Variant::serves(feature::unlike_teacher) || block_.teacher_origins.values != nullptr);
  }

  /// The empty `asm` stops the compiler from computing this address again for each chunk.
  KLOSS_DEVICE_INLINE const float* row_of(const RunOrigins& origins) const {
    const float* values = origins.of_row(row_);
    asm("" : "+l"(values));
    __builtin_assume(__isGlobal(values));
    return values;
  }

  /// Rows of distances are aligned and have no padding, so every offset lies in a run.
  KLOSS_DEVICE_INLINE unsigned run_of(int offset) const {
    return block_.student_origins.run_of(begin_ + offset);
  }

  KLOSS_DEVICE_INLINE Student& logit(int column) const {
    return reinterpret_cast<Student*>(student_)[column - begin_];
  }

  struct LabelValues {
    float student;
    float teacher;
  };

  /// Writes both models' values at a column, and returns the former ones. Each must be exact in its
  /// model's type.
  KLOSS_DEVICE_INLINE LabelValues exchange(int column, LabelValues values) const {
    const auto swap = [&]<class T>(T& stored, float& value) {
      const float former = widen(stored);
      stored = narrow<T>(value);
      value = former;
    };
    swap(logit(column), values.student);
    if (!spec_.has_teacher()) return values;
    with_storage(block_.teacher.type, [&]<class T>(T) {
      swap(reinterpret_cast<T*>(teacher_)[column - begin_], values.teacher);
    });
    return values;
  }

  /// Calls `visit(entry, column)` for this thread's share of the slice's chosen columns.
  template <class Visit>
  KLOSS_DEVICE_INLINE void for_each_chosen(const Chosen& chosen, Visit visit) const {
    if (block_.chosen.count == 0) return;
    for (int entry = CudaTeam::rank(); entry < block_.chosen.count; entry += CudaTeam::size()) {
      const int column =
          block_.place_of(entry == CudaTeam::rank() ? chosen.own : chosen.columns[entry]);
      if (Base::holds(column)) visit(entry, column);
    }
  }

  /// The sums of `round` over this thread's chunks.
  KLOSS_DEVICE_INLINE Statistics<float> own_sums(Fields round, SetAside set_aside,
                                                 const Statistics<float>& known) const {
    const Accumulator accumulator(spec_, round, known);
    Statistics<float> sums;
    for_each_chunk<width, unroll>(0, length_, [&](int offset) {
      Chunk<Lanes> chunk = load(offset);
      if (round == Fields::first_round) chunk.holes = set_aside.lanes_in(chunk);
      const Lanes for_gradient = accumulator.add(chunk, sums).teacher;
      // A variant that overwrites the teacher serves only a teacher of the student's type.
      if (Variant::overwrites_teacher && round == Fields::second_round)
        keep_wide(teacher_ + offset * sizeof(Student), pack<Student>(for_gradient));
    });
    return sums;
  }

  /// Replaces the sums of `round` in `statistics` by the team's.
  KLOSS_DEVICE_INLINE void fold_sums(Fields round, const Statistics<float>& sums,
                                     Statistics<float>& statistics) const {
    copy_fields(spec_, sums_of(round), statistics, sums);
    team_.fold(fields_of(spec_, sums_of(round), statistics));
  }

  template <int kStep, int kUnroll = 1, class Visit>
  KLOSS_DEVICE_INLINE void for_each_chunk(int first, int end, Visit visit) const {
    KLOSS_UNROLL_BY_TEMPLATE_ARGUMENT
    for (int offset = first + CudaTeam::rank() * kStep; offset < end;
         offset += CudaTeam::size() * kStep) {
      visit(offset);
    }
  }

  /// The offsets of the inner chunks: those that hold only columns, and allow 16-byte accesses.
  struct Inner {
    int first;
    int end;
  };

  template <int kStep>
  KLOSS_DEVICE_INLINE Inner inner_chunks(bool aligned) const {
    const int first = begin_ < 0 ? kStep : 0;
    const int whole = Least{}(length_, (block_.columns - begin_) & -kStep);
    return {first, aligned ? Greatest{}(first, whole) : first};
  }

  /// Visits the chunks at the slice's edges, and the inner chunk at `marked`, which is the label's.
  /// The loop over the inner chunks then needs no special cases.
  template <int kStep, class Visit>
  KLOSS_DEVICE_INLINE void for_each_edge_chunk(const Inner& inner, int marked, Visit visit) const {
    const int end = inner.end;
    // The loop starts two steps early: those two visit the first chunk and the marked chunk.
    for_each_chunk<kStep>(end - 2 * kStep, Greatest{}(end, length_), [&](int offset) {
      if (offset == end - kStep) {
        if (marked < inner.first || marked >= end) return;
        offset = marked;
      } else if (offset < end) {
        if (inner.first == 0) return;
        offset = 0;
      }
      visit(offset);
    });
  }

  /// Copies the slice of `row`, with -inf wherever there is no column of the vocabulary.
  template <class T>
  KLOSS_DEVICE_INLINE void stage(const TeamCopies& copies, const void* row, char* scratch) const {
    const T* source = static_cast<const T*>(row) + begin_;
    T* target = reinterpret_cast<T*>(scratch);
    const Inner inner = inner_chunks<slice_granule>(is_wide_aligned(source));
    copies.start(reinterpret_cast<char*>(target + inner.first),
                 reinterpret_cast<const char*>(source + inner.first),
                 (inner.end - inner.first) * sizeof(T));
    if (inner.first == 0 && inner.end == length_) return;
    for_each_edge_chunk<slice_granule>(inner, no_column, [&](int offset) {
      KLOSS_UNROLL
      for (int i = 0; i < slice_granule; ++i) {
        const int column = begin_ + offset + i;
        target[offset + i] =
            column >= 0 && column < block_.columns ? source[offset + i] : T(-infinity);
      }
    });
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

  KLOSS_DEVICE_INLINE Chunk<Lanes> load(int offset, bool is_overwritten = false) const {
    const int column = begin_ + offset;
    Chunk<Lanes> chunk{unpack(load_wide<Student, width>(student_ + offset * sizeof(Student))), 0,
                       block_.first_column + column, -column, block_.columns - column};
    if (spec_.has_teacher()) {
      chunk.teacher = with_storage(block_.teacher.type, [&](auto type) {
        return unpack(load_wide<decltype(type), width>(teacher_ + offset * sizeof(type)));
      });
    }
    chunk.teacher_is_overwritten = is_overwritten;
    if (has_distances) chunk.student_origin = student_origins_[run_of(offset)];
    if (teacher_has_distances()) chunk.teacher_origin = teacher_origins_[run_of(offset)];
    return chunk;
  }

  /// `plain(offset)` gives the gradient of an inner chunk other than `marked`, and `any` of the
  /// rest.
  template <class Plain, class Any>
  KLOSS_DEVICE_INLINE void write(int marked, Plain plain, Any any) const {
    const Inner inner = inner_chunks<width>(Base::is_gradient_aligned());
    for_each_chunk<width, unroll>(inner.first, inner.end, [&](int offset) {
      const Lanes gradient = plain(offset);
      if (offset != marked) Base::store_whole(offset, gradient);
    });
    for_each_edge_chunk<width>(inner, marked,
                               [&](int offset) { Base::store_singly(offset, any(offset)); });
  }

  CudaTeam& team_;
  const LossSpec& spec_;
  char* student_;
  char* teacher_;
  const float* student_origins_;
  const float* teacher_origins_;
};

}  // namespace kloss::detail
