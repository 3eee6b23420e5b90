// What the tests reach of a context beyond its public interface.
#pragma once

#include "support/machine.hpp"

namespace kloss::test {

/// Gives the context the place's team size, and its epilogue GEMM in plain loops.
void fit_out(Context& context, const Place& place);

/// For which the device had to make the logits a second time.
std::int64_t recomputed_blocks(const Context& context);

}  // namespace kloss::test
