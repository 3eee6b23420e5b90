// What a single-read team prefetches into the L2 cache. The logits that stream through the cache
// evict everything else, and a team that waits for memory holds up all of its row's teams.
#pragma once

#include "backend/cuda/copies.hpp"
#include "rows/slicing.hpp"

namespace kloss::detail {

struct Lookahead {
  int rows;

  Lookahead(const Slicing& slicing, int bytes_ahead)
      : rows(std::max(1, bytes_ahead / slicing.bytes() / slicing.slices)) {}

  static KLOSS_DEVICE_INLINE void prefetch_slice(const Block& block, const Slicing& slicing,
                                                 int row, int index) {
    const int first = index * slicing.columns;
    const int count = Least{}(slicing.columns, block.columns - first);
    prefetch_range(block.student.at(row, first), count * size_of(block.student.type));
    if (!block.spec.has_teacher()) return;
    prefetch_range(block.teacher.at(block.teacher_row(row), first),
                   count * size_of(block.teacher.type));
  }

  /// Prefetches this team's words of the mailbox, a later team's slice, and the task that a still
  /// later team will read here. The last warp does this, since the first one starts the copies.
  KLOSS_DEVICE_INLINE void run(const Block& block, const Slicing& slicing, int row, int index,
                               const std::uint32_t* mailbox) const {
    const int lane = CudaTeam::size() - 1 - CudaTeam::rank();
    if (lane >= CudaTeam::warp_size) return;
    const int words = word_count(block.spec, Fields::all);
    if (slicing.slices > 1 && lane < words) prefetch(mailbox + index * words + lane);
    const int later = row + rows;
    if (later + rows < block.rows) prefetch_object(block.tasks[later + rows], lane);
    if (lane == 0 && later < block.rows && !block.tasks[later].skipped())
      prefetch_slice(block, slicing, later, index);
  }
};

}  // namespace kloss::detail
