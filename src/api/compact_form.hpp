// Which 16-bit form, if any, may stand in for a linear student's logits.
#pragma once

#include "api/call.hpp"

namespace kloss::detail {

/// Whether a producer can compute such a layer's logits, given rows on 16-byte boundaries.
bool producer_serves(Type type, std::int64_t features);

/// Refuses a `kept` that the call cannot honour.
std::optional<Form> compact_form(const Request& request, const Checker& checker, const Call& call,
                                 const Resources& resources);

}  // namespace kloss::detail
