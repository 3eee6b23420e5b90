#pragma once

#include "api/checker.hpp"
#include "kloss/arguments.hpp"
#include "linear/linear_call.hpp"

namespace kloss::detail {

/// `name` is what the caller knows the layer by.
LinearSource check_linear(Checker& checker, const std::string& name, const Linear& linear);

/// Sets the gradients of `call`, whose student is `linear`.
void check_linear_gradient(Checker& checker, const Linear& linear, const LinearGradient& gradient,
                           LinearCall& call);

}  // namespace kloss::detail
