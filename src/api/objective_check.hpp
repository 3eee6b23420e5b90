#pragma once

#include "api/checker.hpp"
#include "kloss/arguments.hpp"
#include "terms/plan.hpp"

namespace kloss::detail {

inline constexpr Terms<const char*> term_names = {"cross_entropy", "z_loss",  "log_sum_exp",
                                                  "log_prob",      "entropy", "divergence"};

/// Checks the options, and that the targets go with them. The caller adds what its outputs need.
Plan make_plan(const Checker& checker, const Objective& objective, const Targets& targets,
               std::int64_t vocab_size);

}  // namespace kloss::detail
