#pragma once

#include <cstdint>

namespace kloss::detail {

/// The number of threads in a team on a device.
inline constexpr int least_team_size = 32;
inline constexpr int most_team_size = 128;

/// Each team gets this many bytes of scratch more than it asks for, so that it can align them.
inline constexpr int scratch_alignment = 16;

/// The teams that a job needs.
struct TeamGrid {
  std::int64_t count;
  int size = most_team_size;
  int scratch_bytes = 0;  ///< for each team
};

}  // namespace kloss::detail
