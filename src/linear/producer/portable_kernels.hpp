// The portable producer's kernels, which read a tile of logits and store it in 16 bits.
#pragma once

#include "backend/backend.hpp"
#include "sweep/pass.hpp"

namespace kloss::detail {

/// Runs the first round on adjacent tiles, and stores their exponentials in their `gradient`. Each
/// row of a tile is stored with its maximum at `ranged_bits`, so nothing overflows.
void store_exponentials(const Backend& backend, const Block& tiles, int tile_columns,
                        const Pass& pass, const float* references, int host_team_size);

/// Stores a float32 tile in its `gradient`, as float16 distances. Each index is one run of a row.
struct DistanceJob {
  static constexpr const char* label = "kloss::distances";
  static constexpr int run_columns = 64;
  static constexpr int width = wide_bytes / sizeof(float16);
  using Lanes = Pack<float, width>;

  Block tile;
  RunOrigins origins;
  int first_column;  ///< the tile's, in the block that `origins` belongs to

  KLOSS_INLINE int runs() const { return divide_up(tile.columns, +run_columns); }
  std::int64_t count() const { return tile.rows * runs(); }

  KLOSS_INLINE void operator()(std::int64_t index) const {
    const std::int64_t row = index / runs();
    const int first = static_cast<int>(index % runs()) * run_columns;
    Stored<float, width> logits[run_columns / width];
    load_columns(tile.student.at(row), first, width, tile.columns, logits);
    Lanes highest = RunOrigins::floor;
    KLOSS_UNROLL
    for (const auto& chunk : logits) highest = at_least(unpack(chunk), highest);
    const float origin = RunOrigins::origin_for(highest.greatest());
    origins.of(row, first_column + first) = origin;
    KLOSS_UNROLL
    for (int i = 0; i < run_columns / width; ++i) {
      if (const int column = first + i * width; column < tile.columns)
        store_wide(tile.gradient.at(row, column), pack<float16>(unpack(logits[i]) - origin));
    }
  }
};

}  // namespace kloss::detail
