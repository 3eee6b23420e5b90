#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace kloss::detail {

/// Throws std::runtime_error for a failure, which the caller's next check then does not find.
inline void check_cuda(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("kloss: ") + call +
                           " failed: " + cudaGetErrorString(status));
}

}  // namespace kloss::detail
