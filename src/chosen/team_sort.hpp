#pragma once

#include <cstdint>

#include "simd/scalar.hpp"

namespace kloss::detail {

using SortKey = std::uint64_t;

KLOSS_INLINE SortKey sort_key(std::uint32_t major, std::uint32_t minor) {
  return SortKey{major} << 32 | minor;
}
KLOSS_INLINE std::uint32_t major_of(SortKey key) { return static_cast<std::uint32_t>(key >> 32); }
KLOSS_INLINE std::uint32_t minor_of(SortKey key) { return static_cast<std::uint32_t>(key); }

/// Puts `count` keys, a power of two, in rising order by a bitonic network. All the team's threads
/// call it, and it starts and ends with a barrier.
template <class Team, class Key>
KLOSS_INLINE void sort_in_team(const Team& team, Key* keys, int count) {
  team.team_barrier();
  for (int run = 2; run <= count; run *= 2) {
    for (int distance = run / 2; distance > 0; distance /= 2) {
      for (int pair = team.team_rank(); pair < count / 2; pair += team.team_size()) {
        const int first = 2 * pair - (pair & (distance - 1));
        const Key low = Least{}(keys[first], keys[first + distance]);
        const Key high = Greatest{}(keys[first], keys[first + distance]);
        const bool rises = (first & run) == 0;
        keys[first] = rises ? low : high;
        keys[first + distance] = rises ? high : low;
      }
      team.team_barrier();
    }
  }
}

}  // namespace kloss::detail
