#pragma once

#include <string>

namespace kloss::detail {

/// The message, marked for a Refusal, for shards whose calls differ.
inline std::string disagreement(const std::string& who, const std::string& what) {
  return "the ranks disagree: " + who + " have different " + what +
         ". All ranks of a shard must make the same call; `shard.check_calls` names the first "
         "difference";
}

inline constexpr const char* options_and_shapes = "options, shapes or workspace budgets";

/// What a transport says if the ranks' messages differ in size.
inline std::string other_sizes() { return "kloss: " + disagreement("they", options_and_shapes); }

}  // namespace kloss::detail
