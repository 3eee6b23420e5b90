#pragma once

#include "api/checker.hpp"
#include "sweep/block.hpp"
#include "sweep/ranks.hpp"

namespace kloss::detail {

/// Checks each field of the table, and the shapes that they share. Sets the block's extents, and
/// returns the vocabulary's size.
std::int64_t check_fields(const Request& request, Checker& checker, const Ranks* ranks,
                          Block& block);

}  // namespace kloss::detail
