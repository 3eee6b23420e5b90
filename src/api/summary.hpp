#pragma once

#include <string>

#include "api/call.hpp"

namespace kloss::detail {

/// What must be the same on every rank, one fact to a line.
std::string summarise(const Request& request);

}  // namespace kloss::detail
