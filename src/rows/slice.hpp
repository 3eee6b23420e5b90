// One team's slice of a row, as it lies in the caller's memory.
#pragma once

#include "rows/slicing.hpp"
#include "simd/wide.hpp"
#include "terms/chunk.hpp"

namespace kloss::detail {

/// An offset counts columns from the start of the slice. A chunk is 16 bytes of the student's row.
template <class Student>
class Slice {
 public:
  static constexpr int width = wide_bytes / sizeof(Student);
  using Lanes = Pack<float, width>;

  KLOSS_INLINE Slice(const Block& block, const Slicing& slicing, std::int64_t row, int index)
      : block_(block), row_(row) {
    const auto address = reinterpret_cast<std::uintptr_t>(block.student.at(row));
    begin_ = index * slicing.columns - static_cast<int>(address % wide_bytes / sizeof(Student));
    length_ = Least{}(slicing.columns, (block.width - begin_ + slice_granule - 1) & -slice_granule);
  }

  /// The columns, with padding, rounded up to a granule. Not positive if the row ends earlier.
  KLOSS_INLINE int length() const { return length_; }

  KLOSS_INLINE SetAside set_aside(const RowTask& task) const {
    return block_.set_aside(task, begin_);
  }

  KLOSS_INLINE bool holds(int column) const {
    return column >= begin_ && column - begin_ < length_;
  }

  /// Loads the chunks at `first`, `first + step` and so on. All loads start before any is used.
  template <int kCount>
  KLOSS_INLINE void load(int first, int step, Chunk<Lanes> (&chunks)[kCount]) const {
    const int end = Least{}(block_.columns, begin_ + length_);
    Stored<Student, width> student[kCount];
    load_columns(block_.student.at(row_), begin_ + first, step, end, student);
    if (block_.spec.has_teacher()) {
      with_storage(block_.teacher.type, [&]<class T>(T) KLOSS_LAMBDA_INLINE {
        Stored<T, width> teacher[kCount];
        load_columns(block_.teacher.at(block_.teacher_row(row_)), begin_ + first, step, end,
                     teacher);
        KLOSS_UNROLL
        for (int i = 0; i < kCount; ++i) chunks[i].teacher = unpack(teacher[i]);
      });
    }
    KLOSS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int column = begin_ + first + i * step;
      chunks[i] = {block_.student_origins.logits(row_, column, unpack(student[i])),
                   block_.teacher_origins.logits(row_, column, chunks[i].teacher),
                   block_.first_column + column, -column, end - column};
    }
  }

  /// Writes or adds `gradient_of(chunk)` for all chunks, `kCount` at a time on each of the team's
  /// threads.
  template <int kCount, class Team, class Gradient>
  KLOSS_INLINE void transform(const Team& team, Gradient gradient_of) const {
    const int step = team.team_size() * width;
    // Start at a cache line, so that no line is written before all of it has been read.
    const auto address = reinterpret_cast<std::uintptr_t>(block_.student.at(row_, begin_));
    for (int start = -static_cast<int>(address % device_line_bytes / sizeof(Student));
         start < length_; start += kCount * step) {
      const int first = start + team.team_rank() * width;
      Chunk<Lanes> chunks[kCount]{};
      load(first, step, chunks);
      // A narrower gradient may overwrite logits that another thread reads.
      team.team_barrier();
      KLOSS_UNROLL
      for (int k = 0; k < kCount; ++k) {
        const int offset = first + k * step;
        if (offset >= 0 && offset < length_) store(offset, gradient_of(chunks[k]));
      }
    }
  }

  template <class Team>
  KLOSS_INLINE void fill_with_zeros(const Team& team) const {
    for (int offset = team.team_rank() * width; offset < length_;
         offset += team.team_size() * width)
      store(offset, 0);
  }

  /// Writes or adds any chunk of the gradient.
  KLOSS_INLINE void store(int offset, const Lanes& gradient) const {
    const int column = begin_ + offset;
    if (column >= 0 && column + width <= block_.columns && is_gradient_aligned()) {
      store_whole(offset, gradient);
    } else {
      store_singly(offset, gradient);
    }
  }

 protected:
  KLOSS_INLINE bool is_gradient_aligned() const {
    const auto address = reinterpret_cast<std::uintptr_t>(block_.gradient.at(row_, begin_));
    return (address & (width * size_of(block_.gradient.type) - 1)) == 0;
  }

  /// For an aligned chunk that is all columns.
  KLOSS_INLINE void store_whole(int offset, Lanes gradient) const {
    with_storage(block_.gradient.type, [&]<class T>(T) KLOSS_LAMBDA_INLINE {
      T* const target = gradient_row<T>() + offset;
      if (block_.accumulate) gradient = gradient + unpack(load_wide<T, width>(target));
      store_wide(target, pack<T>(gradient));
    });
  }

  /// Stores one column at a time. Padding columns get 0.
  KLOSS_INLINE void store_singly(int offset, const Lanes& gradient) const {
    const int column = begin_ + offset;
    const int end = block_.accumulate ? block_.columns : block_.width;
    with_storage(block_.gradient.type, [&]<class T>(T) KLOSS_LAMBDA_INLINE {
      T* const target = gradient_row<T>() + offset;
      KLOSS_UNROLL
      for (int lane = 0; lane < width; ++lane) {
        if (column + lane < 0 || column + lane >= end) continue;
        float value = column + lane < block_.columns ? gradient.part[lane] : 0;
        if (block_.accumulate) value += widen(target[lane]);
        target[lane] = narrow<T>(value);
      }
    });
  }

  const Block& block_;
  std::int64_t row_;
  int begin_;  ///< the first column, which is negative if the row starts off a 16-byte boundary
  int length_;

 private:
  template <class T>
  KLOSS_INLINE T* gradient_row() const {
    return static_cast<T*>(block_.gradient.data) + row_ * block_.gradient.pitch + begin_;
  }
};

}  // namespace kloss::detail
