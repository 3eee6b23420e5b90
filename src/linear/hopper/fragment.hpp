// How Hopper's tensor cores lay out a tile of logits in the threads' registers.
#pragma once

#include "terms/chunk.hpp"

namespace kloss::detail {

// Two warp groups take turns on tiles of their own, so one's epilogue hides behind the other's
// multiplying. This is the largest such tile whose accumulators leave registers for the terms.
inline constexpr int hopper_tile_rows = 128;
inline constexpr int hopper_tile_columns = 192;

/// A predicated store. The compiler would emit a branch, and recompute the address inside it.
__device__ __forceinline__ void store_if(bool wanted, float2* target, float2 values) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3};}" ::"r"(
                   int{wanted}),
               "l"(target), "f"(values.x), "f"(values.y));
}

/// One thread's share of a tile's accumulators, as wgmma lays them out. Four adjacent threads share
/// four rows, and of every 8 columns each holds 2.
template <class Accumulators>
struct Fragment {
  static constexpr int rows = 4;
  static constexpr int sharing = 4;
  static constexpr int groups = hopper_tile_columns / 8;
  /// A chunk has one column from each of several groups.
  using Lanes = Pack<float, 6, 8>;
  static constexpr int chunks = 2 * groups / Lanes::parts;

  Accumulators& values;
  int thread;

  __device__ int row(int r) const {
    return thread / 32 * 16 + thread % 32 / sharing + r % 2 * 8 + r / 2 * 64;
  }
  __device__ int column(int chunk, int lane = 0) const {
    return (chunk / 2 * Lanes::parts + lane) * 8 + thread % sharing * 2 + chunk % 2;
  }
  __device__ float& at(int r, int chunk, int lane) const {
    return values((r / 2 * groups + chunk / 2 * Lanes::parts + lane) * 4 + r % 2 * 2 + chunk % 2);
  }

  __device__ bool holds(int column) const { return column % 8 / 2 == thread % sharing; }

  /// Writes the tile's first rows and columns, the latter up to a multiple of 8.
  __device__ __forceinline__ void write(float* tile, std::int64_t pitch, int row_count,
                                        int column_count) const {
    KLOSS_UNROLL
    for (int r = 0; r < rows; ++r) {
      auto* const target = reinterpret_cast<float2*>(tile + row(r) * pitch + column(0));
      const int end = row(r) < row_count ? column_count : 0;
      KLOSS_UNROLL
      for (int group = 0; group < groups; ++group) {
        const int chunk = group / Lanes::parts * 2;
        const int lane = group % Lanes::parts;
        store_if(group * 8 < end, target + group * 4, {at(r, chunk, lane), at(r, chunk + 1, lane)});
      }
    }
  }

  /// Moves each row's values up by one, and gives the last row those of `last`.
  __device__ __forceinline__ void rotate(const Chunk<Lanes> (&last)[chunks]) const {
    KLOSS_UNROLL
    for (int i = 0; i < chunks * Lanes::parts; ++i) {
      const int chunk = i / Lanes::parts;
      const int lane = i % Lanes::parts;
      KLOSS_UNROLL
      for (int r = 1; r < rows; ++r) at(r - 1, chunk, lane) = at(r, chunk, lane);
      at(rows - 1, chunk, lane) = last[chunk].student.part[lane];
    }
  }

  /// `change(column)` gives the function that replaces each of that column's logits.
  template <class Change>
  __device__ __forceinline__ void for_each_column(Change change) const {
    KLOSS_UNROLL
    for (int i = 0; i < chunks * Lanes::parts; ++i) {
      const int chunk = i / Lanes::parts;
      const int lane = i % Lanes::parts;
      const auto of_column = change(column(chunk, lane));
      KLOSS_UNROLL
      for (int r = 0; r < rows; ++r) at(r, chunk, lane) = of_column(at(r, chunk, lane));
    }
  }
};

}  // namespace kloss::detail
