#include "sweep/single_read_plan.hpp"

#include <algorithm>

#include "rows/slicing.hpp"

namespace kloss::detail {
namespace {

/// A team's shared memory beside its slice: its own reductions', and Kokkos's.
constexpr int team_overhead_bytes = 2 * 1024;
/// Memory that gives a multiprocessor more than this, as an H200's does, needs one more team to
/// keep it busy. With a teacher, instructions set the speed, and smaller slices would add to them.
constexpr double fast_bytes_per_second = 30e9;
/// A nearer slice would not have arrived when its team starts.
constexpr double seconds_ahead = 1.88e-6;
/// A slice that is farther ahead than this share of the L2 cache would have been evicted.
constexpr int cache_per_byte_ahead = 6;

}  // namespace

SingleReadPlan SingleReadPlan::of(const GpuLimits& gpu, bool has_teacher) {
  if (gpu.multiprocessors == 0) return {};
  const bool is_fast = gpu.bytes_per_second / gpu.multiprocessors > fast_bytes_per_second;
  const int teams = single_read_teams + (is_fast && !has_teacher ? 1 : 0);
  const int room = gpu.shared_bytes / teams - gpu.reserved_shared_bytes - team_overhead_bytes;
  const auto ahead = static_cast<std::int64_t>(gpu.bytes_per_second * seconds_ahead);
  return {std::min(most_slice_bytes, room / 1024 * 1024), gpu.multiprocessors,
          static_cast<int>(std::min(ahead, gpu.cache_bytes / cache_per_byte_ahead))};
}

}  // namespace kloss::detail
