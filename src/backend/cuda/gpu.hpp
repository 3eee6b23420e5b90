// What a GPU can run of this build, and what it has to run it with.
#pragma once

#include <string>

#include "backend/gpu_limits.hpp"

namespace kloss::detail {

struct Gpu {
  std::string description;  ///< its name, and the code that it gets
  bool overlaps_launches;   ///< see chain.hpp
  GpuLimits limits;         ///< of the whole GPU
};

/// Throws if the GPU cannot run this build, where Kokkos would abort. Warns once if the driver must
/// compile the kernels. `device` becomes the thread's current one.
Gpu usable_gpu(int device);

}  // namespace kloss::detail
