#pragma once

#include "api/call.hpp"

namespace kloss::detail {

/// Which rows a linear call leaves out of its GEMMs. `call` lacks only its `skipping`.
Skipping skipping_of(const Request& request, const Call& call, const Resources& resources);

}  // namespace kloss::detail
