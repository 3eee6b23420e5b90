// What a launch says about its teams.
#pragma once

namespace kloss::detail {

/// A device's teams have from `least_team_size` to `most_team_size` threads.
inline constexpr int least_team_size = 32;
inline constexpr int most_team_size = 128;

}  // namespace kloss::detail
