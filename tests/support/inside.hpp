// What the tests reach of a context beyond its public interface.
#pragma once

#include "support/machine.hpp"

namespace kloss::test {

/// Gives the context the place's team size, and its choice of form.
void fit_out(Context& context, const Place& place);

/// Whether the context has Hopper's epilogue GEMM.
bool has_fused_producer(const Context& context);

/// The most float32 columns in one slice of a single read without a teacher, on the context's GPU.
std::size_t single_read_width(const Context& context);

/// The rows and columns of a block in the latest `forward_backward`.
std::pair<std::int64_t, std::int64_t> block_shape(const Context& context);

/// The blocks that had a row whose exponentials were out of range.
std::int64_t recomputed_blocks(const Context& context);

/// The tokens in each product of the context's own GEMM during `calls`.
std::vector<std::int64_t> tokens_of_gemms(Context& context, const std::function<void()>& calls);

}  // namespace kloss::test
