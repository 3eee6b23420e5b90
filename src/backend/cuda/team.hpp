// A CUDA team that combines its threads' values with one barrier, where Kokkos takes several.
// It uses CUDA's own indices, barrier and scratch, since Kokkos's cost instructions at every use.
#pragma once

#include <cstdint>

#include "backend/team_grid.hpp"
#include "simd/scalar.hpp"

#define KLOSS_DEVICE_INLINE __device__ __forceinline__

namespace kloss::detail {

/// A `Fields` argument lists a thread's values: `fields(visit)` calls `visit(join, value)` for
/// each. The order of the joins depends only on the team's size.
class CudaTeam {
 public:
  static constexpr int warp_size = 32;

  static KLOSS_DEVICE_INLINE int rank() { return static_cast<int>(threadIdx.y); }
  static KLOSS_DEVICE_INLINE int size() { return static_cast<int>(blockDim.y); }
  static KLOSS_DEVICE_INLINE void barrier() { __syncthreads(); }

  /// All of the launch's shared memory. A kernel that uses it cannot use Kokkos's team operations.
  static KLOSS_DEVICE_INLINE char* scratch() {
    extern __shared__ uint4 team_memory[];
    return reinterpret_cast<char*>(team_memory);
  }

  /// Increments `counter` once for the team, and gives every thread its former value.
  KLOSS_DEVICE_INLINE unsigned draw(unsigned* counter) {
    unsigned ticket = 0;
    if (rank() == 0) ticket = atomicInc(counter, ~0U);
    broadcast([&](auto visit) { visit(Plus{}, ticket); });
    return ticket;
  }

  /// Replaces each value by its join over the thread's warp.
  template <class Fields>
  static KLOSS_DEVICE_INLINE void fold_warp(Fields fields) {
    fields([](auto join, auto& value) {
      KLOSS_UNROLL
      for (int distance = warp_size / 2; distance > 0; distance /= 2) {
        value = join(value, __shfl_xor_sync(~0U, value, distance));
      }
    });
  }

  /// Replaces each value by its join over the team. This is also a barrier.
  template <class Fields>
  KLOSS_DEVICE_INLINE void fold(Fields fields) {
    fold_warp(fields);
    share(fields, rank() % warp_size == 0, [](auto join, auto& value, const auto* warps) {
      value = warps[0];
      KLOSS_UNROLL
      for (int warp = 1; warp < most_warps; ++warp) {
        const auto next = warps[warp];
        if (warp * warp_size < size()) value = join(value, next);
      }
    });
  }

  /// Replaces each value by the first thread's. This is also a barrier.
  template <class Fields>
  KLOSS_DEVICE_INLINE void broadcast(Fields fields) {
    share(fields, rank() == 0,
          [](auto /*join*/, auto& value, const auto* warps) { value = *warps; });
  }

 private:
  static constexpr int most_warps = most_team_size / warp_size;
  static constexpr int most_fields = 16;
  struct alignas(16) Slot {
    std::uint32_t room[most_warps];
  };

  /// Each thread that `speaks` stores its warp's values. Then all threads `read` each field's slot.
  template <class Fields, class Read>
  KLOSS_DEVICE_INLINE void share(Fields fields, bool speaks, Read read) {
    // Successive calls use alternate banks, so a fast warp cannot overwrite what a slow one has yet
    // to read.
    Slot* const bank = banks() + (bank_ ^= most_fields);
    if (speaks) {
      Slot* slot = bank;
      fields(
          [&](auto /*join*/, auto& value) { typed(*slot++, value)[rank() / warp_size] = value; });
    }
    barrier();
    Slot* slot = bank;
    fields([&](auto join, auto& value) { read(join, value, typed(*slot++, value)); });
  }

  static KLOSS_DEVICE_INLINE Slot* banks() {
    __shared__ Slot memory[2 * most_fields];
    return memory;
  }

  template <class Value>
  static KLOSS_DEVICE_INLINE Value* typed(Slot& slot, const Value& /*as*/) {
    static_assert(sizeof(Value) == sizeof(std::uint32_t));
    return reinterpret_cast<Value*>(&slot);
  }

  int bank_ = 0;
};

}  // namespace kloss::detail
