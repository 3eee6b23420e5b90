// The team that a job sees. On a device it is a Kokkos team. On the host it is one iteration of a
// range: its sums then keep their order with any number of threads, and Kokkos 3 can launch it from
// any thread.
#pragma once

#include "backend/reducer.hpp"

namespace kloss::detail {

/// A host team of one thread, with the functions of a Kokkos team member that jobs use.
struct SoloMember {
  /// The most scratch that a job may ask for.
  static constexpr int most_scratch_bytes = 21 << 10;

  int number;
  int count;
  void* scratch;

  KLOSS_INLINE int league_rank() const { return number; }
  KLOSS_INLINE int league_size() const { return count; }
  KLOSS_INLINE int team_rank() const { return 0; }
  KLOSS_INLINE int team_size() const { return 1; }
  KLOSS_INLINE void team_barrier() const {}
  KLOSS_INLINE void team_broadcast(unsigned& /*value*/, int /*from*/) const {}
};

/// Jobs take this as a template parameter, so their headers need no Kokkos.
template <class Member>
class Team : public Member {
 public:
  KLOSS_INLINE explicit Team(const Member& member) : Member(member) {}

  /// Reduces `body(index, value)` over the indices below `count`, and gives every thread the
  /// result. `rule` has `identity()` and `join(into, part)`.
  template <class Rule, class Body>
  KLOSS_INLINE auto reduce(int count, const Rule& rule, Body body) const {
    decltype(rule.identity()) result;
    run(count, body, Reducer(result, rule));
    return result;
  }

  template <class Value, class Body>
  KLOSS_INLINE void sum(int count, Value& result, Body body) const {
    run(count, body, Kokkos::Sum<Value>(result));
  }

  /// The maximum, which is no lower than `floor`.
  template <class Body>
  KLOSS_INLINE float greatest(int count, float floor, Body body) const {
    float result = 0;
    run(count, body, Kokkos::Max<float>(result));
    return Greatest{}(result, floor);
  }

  /// Calls `visit(index, holds(index), rank)` for each index below `count`. Its rank is the number
  /// of lower indices that `holds` is true of.
  template <class Holds, class Visit>
  KLOSS_INLINE void rank(int count, Holds holds, Visit visit) const {
    const auto step = [&](int index, int& lower, bool is_final) {
      const bool own = holds(index);
      if (is_final) visit(index, own, lower);
      lower += own ? 1 : 0;
    };
    if constexpr (is_solo) {
      for (int index = 0, lower = 0; index < count; ++index) step(index, lower, true);
    } else {
      Kokkos::parallel_scan(Kokkos::TeamThreadRange(static_cast<const Member&>(*this), count),
                            step);
    }
  }

  /// Returns the scratch that the job asked for. Call it once.
  KLOSS_INLINE void* take_scratch([[maybe_unused]] int bytes) const {
    if constexpr (is_solo) {
      return this->scratch;
    } else {
      return this->team_shmem().get_shmem_aligned(bytes, alignof(double));
    }
  }

  /// Atomic. Returns the former value.
  template <class Integer>
  static KLOSS_INLINE Integer increment(Integer* counter) {
    return Kokkos::atomic_fetch_add(counter, Integer{1});
  }

  static KLOSS_INLINE void memory_fence() { Kokkos::memory_fence(); }

 private:
  static constexpr bool is_solo = std::is_same_v<Member, SoloMember>;

  template <class Body, class AnyReducer>
  KLOSS_INLINE void run(int count, Body body, const AnyReducer& reducer) const {
    if constexpr (is_solo) {
      reducer.init(reducer.reference());
      for (int index = 0; index < count; ++index) body(index, reducer.reference());
    } else {
      Kokkos::parallel_reduce(Kokkos::TeamThreadRange(static_cast<const Member&>(*this), count),
                              body, reducer);
    }
  }
};

}  // namespace kloss::detail
