// How much of a GPU a stream's kernels may use. MPS limits and green contexts grant only a part.
#pragma once

#include "backend/cuda/driver.hpp"
#include "backend/space.hpp"

namespace kloss::detail {

inline int usable_multiprocessors(const Kokkos::Cuda& space) {
  // This count already reflects a limit that MPS sets for the whole process.
  int count = 0;
  check_cuda(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, space.cuda_device()),
             "cudaDeviceGetAttribute");
#if CUDART_VERSION >= 12050
  CUexecAffinityParam affinity{};
  if (KLOSS_ASK_DRIVER(cuCtxGetExecAffinity, &affinity, CU_EXEC_AFFINITY_TYPE_SM_COUNT)) {
    count = std::min(count, static_cast<int>(affinity.param.smCount.val));
  }
  CUgreenCtx green = nullptr;
  if (KLOSS_ASK_DRIVER(cuStreamGetGreenCtx, space.cuda_stream(), &green) && green != nullptr) {
    CUdevResource resource{};
    const bool known =
        KLOSS_ASK_DRIVER(cuGreenCtxGetDevResource, green, &resource, CU_DEV_RESOURCE_TYPE_SM);
    count = std::min(count, known ? static_cast<int>(resource.sm.smCount) : 1);
  }
#endif
  return count;
}

}  // namespace kloss::detail
