#pragma once

#include <cstdint>

namespace kloss::detail {

/// What a GPU offers to one stream. All are 0 for any back end but CUDA.
struct GpuLimits {
  int multiprocessors = 0;
  int shared_bytes = 0;           ///< of one multiprocessor
  int reserved_shared_bytes = 0;  ///< that the driver takes for each team
  std::int64_t cache_bytes = 0;   ///< of the L2
  double bytes_per_second = 0;    ///< of the memory, at its peak
};

}  // namespace kloss::detail
