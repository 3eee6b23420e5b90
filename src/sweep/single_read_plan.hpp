// The single read's sizes, which follow from the GPU.
#pragma once

#include "backend/gpu_limits.hpp"

namespace kloss::detail {

/// So many teams keep a multiprocessor's loads in flight while some of them compute or wait. Each
/// kernel's registers leave room for that many.
inline constexpr int single_read_teams = 6;

struct SingleReadPlan {
  /// The most bytes in a slice, with which the wanted teams fit in a multiprocessor.
  int slice_bytes = 0;
  /// The most slices in a row. A row's teams wait for one another, so they must all be resident.
  /// One for each multiprocessor leaves room for other streams' kernels.
  int most_slices = 0;
  /// How far ahead of its own slice a team prefetches.
  int bytes_ahead = 0;

  static SingleReadPlan of(const GpuLimits& gpu, bool has_teacher);
};

}  // namespace kloss::detail
