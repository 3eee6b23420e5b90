#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace kloss::detail {

/// Throws std::runtime_error for a failure, and clears it so that the caller does not see it again.
inline void check_cuda(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("kloss: ") + call +
                           " failed: " + cudaGetErrorString(status));
}

inline void throw_failed_launch(cudaError_t status, const char* label) {
  check_cuda(status, (std::string("the launch of ") + label).c_str());
}

}  // namespace kloss::detail
