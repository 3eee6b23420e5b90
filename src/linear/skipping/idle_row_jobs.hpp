// The kernels that move a block's idle rows behind its live ones.
#pragma once

#include "linear/skipping/partition.hpp"

namespace kloss::detail {

/// A row is live unless its gradient is 0. `place` sets places[row] to the row itself, which a
/// FillHolesJob then changes for the rows that move.
struct IsNotIdle {
  LossSpec spec;
  RowMemory rows;
  int* places;

  KLOSS_INLINE bool operator()(int row) const { return !rows.is_idle(spec, row); }
  KLOSS_INLINE void place(int row, int /*index*/, bool /*is_live*/) const { places[row] = row; }
};

/// Fills each idle row among the first of a block with a live row from behind those. That moves
/// the fewest rows. Each team moves one row.
struct FillHolesJob {
  static constexpr const char* label = "kloss::fill_holes";

  Partition partition;  ///< of one span
  int* places;          ///< of each row. The two rows of a move trade theirs
  Matrix values;        ///< with rows on 16-byte boundaries
  int columns;

  TeamGrid teams() const { return {partition.rows / 2}; }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    using Words = Stored<float, wide_bytes / sizeof(float)>;
    constexpr int batch = 8;
    const int live = partition.ends[0];
    const int move = team.league_rank();
    if (live + move >= partition.rows) return;
    const int hole = partition.order[live + move];
    if (hole >= live) return;
    const int mover = partition.order[live - 1 - move];
    if (team.team_rank() == 0) {
      places[hole] = mover;
      places[mover] = hole;
    }
    const auto* const source = reinterpret_cast<const Words*>(values.at(mover));
    auto* const target = reinterpret_cast<Words*>(values.at(hole));
    const int count = divide_up(columns, wide_bytes / size_of(values.type));
    const int step = team.team_size();
    for (int first = team.team_rank(); first < count; first += batch * step) {
      Words words[batch];
      KLOSS_UNROLL
      for (int i = 0; i < batch; ++i)
        words[i] = load_wide<float, Words::words>(source + Least{}(first + i * step, count - 1));
      KLOSS_UNROLL
      for (int i = 0; i < batch; ++i) {
        if (first + i * step < count) store_wide(target + first + i * step, words[i]);
      }
    }
  }
};

}  // namespace kloss::detail
