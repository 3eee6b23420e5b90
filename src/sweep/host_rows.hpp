#pragma once

#include <cstdint>

#include "sweep/schedule.hpp"

namespace kloss::detail {

/// Runs a pass over the rows [first, last) on the calling thread, with the host's vector unit.
/// This is compiled apart from Kokkos: a device compiler cannot read the vector types.
template <class Student>
void run_host_rows(const Block& block, const Pass& pass, std::int64_t first, std::int64_t last);

/// The instruction set that `run_host_rows` was built for.
template <class Student>
const char* host_instructions();

}  // namespace kloss::detail
