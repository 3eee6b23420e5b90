// A CUDA team that combines its threads' values with one barrier, where Kokkos takes several.
#pragma once

#include "lanes/launch.hpp"

#define KLOSS_DEVICE_INLINE __device__ __forceinline__

namespace kloss::detail {

class CudaTeam {
 public:
  KLOSS_DEVICE_INLINE explicit CudaTeam(const CudaMember& member) : member_(member) {}

  KLOSS_DEVICE_INLINE int rank() const { return member_.team_rank(); }
  KLOSS_DEVICE_INLINE int size() const { return member_.team_size(); }
  KLOSS_DEVICE_INLINE void barrier() const { member_.team_barrier(); }

  /// The next `bytes` of the team's scratch, aligned to 16.
  KLOSS_DEVICE_INLINE char* scratch(int bytes) const {
    void* memory = member_.team_shmem().get_shmem_aligned(bytes, 16);
    __builtin_assume(__isShared(memory));
    return static_cast<char*>(memory);
  }

  /// Increments `counter` once for the team, and gives every thread its former value.
  KLOSS_DEVICE_INLINE unsigned draw(unsigned* counter) {
    unsigned ticket = rank() == 0 ? Kokkos::atomic_fetch_add(counter, 1U) : 0;
    unsigned* const shared = slot_of(banks()[bank_ ^= 1][0], ticket);
    if (rank() == 0) *shared = ticket;
    barrier();
    return *shared;
  }

  /// `fields(combine)` calls `combine(join, value)` for each of the thread's values. Each is
  /// replaced by its join over the team, in an order that only the team's size decides.
  /// This is also a barrier.
  template <class Fields>
  KLOSS_DEVICE_INLINE void fold(Fields fields) {
    // Successive folds use alternate banks, so a fast warp cannot overwrite what a slow one has yet
    // to read.
    auto& slots = banks()[bank_ ^= 1];
    int slot = 0;
    fields([&](auto join, auto& value) {
      KLOSS_UNROLL
      for (int distance = warp_size / 2; distance > 0; distance /= 2) {
        value = join(value, __shfl_xor_sync(~0U, value, distance));
      }
      if (rank() % warp_size == 0) slot_of(slots[slot], value)[rank() / warp_size] = value;
      ++slot;
    });
    barrier();
    slot = 0;
    fields([&](auto join, auto& value) {
      const auto* warps = slot_of(slots[slot++], value);
      value = warps[0];
      KLOSS_UNROLL
      for (int warp = 1; warp < most_warps; ++warp) {
        if (warp * warp_size < size()) value = join(value, warps[warp]);
      }
    });
  }

 private:
  static constexpr int warp_size = 32;
  static constexpr int most_warps = most_team_size / warp_size;
  static constexpr int most_fields = 16;
  struct alignas(16) Slot {
    std::uint32_t room[most_warps];
  };
  using Bank = Slot[most_fields];

  static KLOSS_DEVICE_INLINE Bank* banks() {
    __shared__ Bank memory[2];
    return memory;
  }

  template <class Value>
  static KLOSS_DEVICE_INLINE Value* slot_of(Slot& slot, const Value& /*of_type*/) {
    static_assert(sizeof(Value) == sizeof(std::uint32_t));
    return reinterpret_cast<Value*>(&slot);
  }

  const CudaMember& member_;
  int bank_ = 0;
};

}  // namespace kloss::detail
