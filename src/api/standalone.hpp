// For callers that know nothing of Kokkos: the C API and Python.
#pragma once

#include <memory>

#include "kloss/context.hpp"

namespace kloss::detail {

/// Starts Kokkos unless it is running, and then also stops it at exit. A context for `device`
/// memory queues its calls on the CUDA `stream`. The context may outlive Kokkos.
std::shared_ptr<Context> make_standalone_context(Memory memory, void* stream,
                                                 const ContextOptions& options);

}  // namespace kloss::detail
