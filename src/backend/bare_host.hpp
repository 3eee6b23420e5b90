// The host without a running Kokkos, which cannot start on a machine that lacks its GPU.
#pragma once

#include <memory>

#include "backend/backend.hpp"

namespace kloss::detail {

/// Takes the place of an execution space. It runs the host's schedule in plain OpenMP loops.
struct BareHost {
  using execution_space = BareHost;  // NOLINT(readability-identifier-naming)
  static const char* name() { return "Host"; }
};

std::unique_ptr<Backend> make_bare_host_backend();

}  // namespace kloss::detail
