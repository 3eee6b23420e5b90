// How a row is cut into slices, one for each team.
#pragma once

#include <algorithm>

#include "backend/team_grid.hpp"
#include "rows/block.hpp"

namespace kloss::detail {

/// The most bytes in a slice, student and teacher together. A single read holds its slices in
/// shared memory, and takes smaller ones on a GPU that has less of that than an H100.
inline constexpr int most_slice_bytes = 35 * 1024;
/// Slices start at multiples of this many columns, so each has the 16-byte alignment of its row.
inline constexpr int slice_granule = 8;
/// If a row has several slices, each is a multiple of this, so that all of a warp's threads work.
inline constexpr int split_granule = 256;

constexpr int most_slice_columns(int bytes_per_column, int slice_bytes = most_slice_bytes) {
  return slice_bytes / bytes_per_column / split_granule * split_granule;
}

/// This depends on the width, the types and the alignment alone, so that a row's bits do not depend
/// on the batch.
struct Slicing {
  int slices;
  int columns;  ///< in each slice
  int student_bytes;
  int teacher_bytes;

  explicit Slicing(const Block& block, int slice_bytes = most_slice_bytes) {
    const int student_size = size_of(block.student.type);
    const int teacher_size = block.spec.has_teacher() ? size_of(block.teacher.type) : 0;
    // A row that starts between 16-byte boundaries is covered from the boundary before it.
    const bool aligned = block.student.is_aligned();
    const int covered = std::max(1, block.width + (aligned ? 0 : 16 / student_size - 1));
    slices = divide_up(covered, most_slice_columns(student_size + teacher_size, slice_bytes));
    columns = round_up(divide_up(covered, slices), slices > 1 ? split_granule : slice_granule);
    student_bytes = columns * student_size;
    teacher_bytes = columns * teacher_size;
  }

  int bytes() const { return student_bytes + teacher_bytes; }

  /// A short row gets a smaller team. With under 128 bytes for each thread, combining the threads'
  /// sums costs more than computing them.
  int team_size() const {
    int size = most_team_size;
    while (slices == 1 && size > least_team_size && bytes() < size * 128) size /= 2;
    return size;
  }
};

}  // namespace kloss::detail
