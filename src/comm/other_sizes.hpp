#pragma once

namespace kloss::detail {

/// What a transport says if it finds that the ranks' messages differ in size.
inline constexpr const char* other_sizes =
    "kloss: the ranks disagree: they have different options, shapes or workspace budgets. All "
    "ranks of a shard must make the same call; shard.check_calls names the first difference";

}  // namespace kloss::detail
