// What a single-read team asks to be brought into the device's cache. The logits that stream
// through it evict all else, and a team that waits for memory holds its scratch, and its siblings
// theirs.
#pragma once

#include "lanes/cuda_copies.hpp"
#include "sweep/tiling.hpp"

namespace kloss::detail {

KLOSS_DEVICE_INLINE void prefetch_slice(const Block& block, const Tiling& tiling, int row,
                                        int index) {
  const int first = index * tiling.columns;
  const int count = Least{}(tiling.columns, block.columns - first);
  prefetch_range(block.student.at(row, first), count * size_of(block.student.type));
  if (!block.spec.has_teacher()) return;
  prefetch_range(block.teacher.at(row, first), count * size_of(block.teacher.type));
}

/// Asks for this team's share of its row's mailbox, for a later team's slice, and for the task that
/// a still later team will read here. The last warp does it, since the first starts the copies.
KLOSS_DEVICE_INLINE void look_ahead(const Block& block, const Tiling& tiling, int row, int index,
                                    const std::uint32_t* mailbox) {
  const int lane = CudaTeam::size() - 1 - CudaTeam::rank();
  if (lane >= CudaTeam::warp_size) return;
  const int words = word_count(block.spec, Fields::all);
  if (tiling.slices > 1 && lane < words) prefetch(mailbox + index * words + lane);
  const int later = row + tiling.rows_ahead;
  if (later + tiling.rows_ahead < block.rows)
    prefetch_object(block.tasks[later + tiling.rows_ahead], lane);
  if (lane == 0 && later < block.rows && !block.tasks[later].skipped())
    prefetch_slice(block, tiling, later, index);
}

}  // namespace kloss::detail
