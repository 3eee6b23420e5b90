// How the team schedules cut a row into slices.
#pragma once

#include <algorithm>

#include "lanes/team_shape.hpp"
#include "sweep/block.hpp"

namespace kloss::detail {

/// A slice of the student and the teacher together. Six such teams fit in an H100 multiprocessor's
/// shared memory, enough to keep its loads in flight while some of them compute or wait.
inline constexpr int slice_bytes = 35 * 1024;
inline constexpr int teams_per_multiprocessor = 6;
/// As it starts, a team requests the slice that lies this far ahead. A nearer one would not have
/// arrived when its team starts, and a much farther one would have been evicted.
inline constexpr int bytes_ahead = 6 << 20;
/// The portable schedule keeps its loads in registers: 64 bytes for each thread, or for a lean
/// gradient 128, since memory turns from reading to writing less often then.
template <class Variant>
inline constexpr int statistics_batch = Variant::has_teacher ? 2 : 4;
template <class Variant>
inline constexpr int gradient_batch = Variant::is_lean ? 8 : statistics_batch<Variant>;
/// These leave its threads registers enough. Spilling costs more than fewer teams do.
inline constexpr int lean_statistics_teams = 8;
inline constexpr int portable_teams = 5;
/// Its joins rescale, so each thread takes at least this many columns.
inline constexpr int columns_per_reducing_thread = 160;
/// With fewer bytes per thread, combining the threads' sums costs more than making them.
inline constexpr int least_bytes_per_thread = 128;
/// Slices start at multiples of this, so each starts as its row does, relative to 16 bytes.
inline constexpr int slice_granule = 8;
/// Those of a split row hold multiples of this, so that no warp works on a part of its chunks.
inline constexpr int split_granule = 256;

constexpr int most_slice_columns(int bytes_per_column) {
  return slice_bytes / bytes_per_column / split_granule * split_granule;
}

/// Depends on the width, the types and the alignment alone, so a row's bits ignore the batch.
struct Tiling {
  int slices;
  int columns;  ///< per slice
  int student_bytes;
  int teacher_bytes;
  int rows_ahead;

  explicit Tiling(const Block& block) {
    const int student_size = size_of(block.student.type);
    const int teacher_size = block.spec.has_teacher() ? size_of(block.teacher.type) : 0;
    // A row that starts between 16-byte boundaries is covered from the boundary before it.
    const bool aligned = block.student.is_aligned();
    const int covered = std::max(1, block.width + (aligned ? 0 : 16 / student_size - 1));
    slices = divide_up(covered, most_slice_columns(student_size + teacher_size));
    columns = round_up(divide_up(covered, slices), slices > 1 ? split_granule : slice_granule);
    student_bytes = columns * student_size;
    teacher_bytes = columns * teacher_size;
    rows_ahead = std::max(1, bytes_ahead / bytes() / slices);
  }

  KLOSS_INLINE int bytes() const { return student_bytes + teacher_bytes; }

  int reducing_team_size() const {
    int size = most_team_size;
    while (size > least_team_size && columns < size * columns_per_reducing_thread) size /= 2;
    return size;
  }

  int team_size() const {
    int size = most_team_size;
    while (slices == 1 && size > least_team_size && bytes() < size * least_bytes_per_thread)
      size /= 2;
    return size;
  }
};

}  // namespace kloss::detail
