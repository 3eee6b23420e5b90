// A Kokkos team's threads, and how they combine their values.
#pragma once

#include <string>
#include <type_traits>

#include "lanes/scalar.hpp"
#include "lanes/space.hpp"

namespace kloss::detail {

/// A device's teams have a multiple of `least_team_size` threads, up to `most_team_size`.
inline constexpr int least_team_size = 32;
inline constexpr int most_team_size = 128;

template <class Space>
class Team {
 public:
  using Member = typename Kokkos::TeamPolicy<Space>::member_type;

  KLOSS_INLINE explicit Team(const Member& member) : member_(member) {}

  KLOSS_INLINE int number() const { return member_.league_rank(); }
  KLOSS_INLINE int count() const { return member_.league_size(); }
  KLOSS_INLINE int rank() const { return member_.team_rank(); }
  KLOSS_INLINE int size() const { return member_.team_size(); }
  KLOSS_INLINE void barrier() const { member_.team_barrier(); }

  /// The next `bytes` of the team's scratch, aligned to 16.
  KLOSS_INLINE char* scratch(int bytes) const {
    void* memory = member_.team_shmem().get_shmem_aligned(bytes, 16);
#ifdef __CUDA_ARCH__
    __builtin_assume(__isShared(memory));
#endif
    return static_cast<char*>(memory);
  }

  /// Increments `counter` once for the team, and gives every thread its former value.
  KLOSS_INLINE unsigned draw(unsigned* counter) {
    unsigned ticket = rank() == 0 ? Kokkos::atomic_fetch_add(counter, 1U) : 0;
#ifdef __CUDA_ARCH__
    unsigned* const shared = slot_of(banks()[bank_ ^= 1][0], ticket);
    if (rank() == 0) *shared = ticket;
    barrier();
    return *shared;
#else
    member_.team_broadcast(ticket, 0);
    return ticket;
#endif
  }

  /// `fields(combine)` calls `combine(join, value)` for each of the thread's values. Each is
  /// replaced by its join over the team, in an order that only the team's size decides.
  /// This is also a barrier.
  template <class Fields>
  KLOSS_INLINE void fold(Fields fields) {
#ifdef __CUDA_ARCH__
    // Kokkos's reduction takes several barriers per value; here all values share one. Successive
    // folds use alternate banks, so a fast warp cannot overwrite what a slow one has yet to read.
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
#else
    fields([&](auto join, auto& value) {
      using Value = std::remove_reference_t<decltype(value)>;
      if constexpr (std::is_same_v<decltype(join), Plus>) {
        member_.team_reduce(Kokkos::Sum<Value>(value));
      } else if constexpr (std::is_same_v<decltype(join), Least>) {
        member_.team_reduce(Kokkos::Min<Value>(value));
      } else {
        member_.team_reduce(Kokkos::Max<Value>(value));
      }
    });
    barrier();
#endif
  }

 private:
#ifdef __CUDA_ARCH__
  static constexpr int warp_size = 32;
  static constexpr int most_warps = most_team_size / warp_size;
  static constexpr int most_fields = 16;
  struct alignas(16) Slot {
    double room[most_warps];
  };
  using Bank = Slot[most_fields];

  static __device__ Bank* banks() {
    __shared__ Bank memory[2];
    return memory;
  }

  template <class Value>
  static __device__ Value* slot_of(Slot& slot, const Value& /*of_type*/) {
    return reinterpret_cast<Value*>(&slot);
  }
#endif

  const Member& member_;
  [[maybe_unused]] int bank_ = 0;
};

/// Runs `kernel` on `teams` teams of `team_size` threads on a device, or of one on the host.
/// `kTeamsPerUnit` of them should fit on a multiprocessor, which limits their registers.
template <int kTeamsPerUnit = 1, class Space, class Kernel>
void launch_teams(const std::string& label, const Space& space, std::int64_t teams, int team_size,
                  int scratch_bytes, const Kernel& kernel) {
  if (teams == 0) return;
  Kokkos::TeamPolicy<Space, Kokkos::LaunchBounds<most_team_size, kTeamsPerUnit>> policy(
      space, static_cast<int>(teams), is_host<Space> ? 1 : team_size);
  if (scratch_bytes > 0) policy.set_scratch_size(0, Kokkos::PerTeam(scratch_bytes + 16));
  // Without the hint, a large kernel goes through constant memory, and the host waits for it.
  Kokkos::parallel_for(label,
                       Kokkos::Experimental::require(
                           policy, Kokkos::Experimental::WorkItemProperty::HintLightWeight),
                       kernel);
}

/// Runs `kernel(index)` for each index below `count`.
template <class Space, class Kernel>
void launch_range(const std::string& label, const Space& space, std::int64_t count,
                  const Kernel& kernel) {
  if (count == 0) return;
  const Kokkos::RangePolicy<Space, Kokkos::IndexType<std::int64_t>> policy(space, 0, count);
  Kokkos::parallel_for(label,
                       Kokkos::Experimental::require(
                           policy, Kokkos::Experimental::WorkItemProperty::HintLightWeight),
                       kernel);
}

}  // namespace kloss::detail
