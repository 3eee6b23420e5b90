#include "linear/blocking.hpp"

#include <algorithm>
#include <limits>

namespace kloss::detail {
namespace {

/// Each group of rows rounds a 16-bit weight gradient. With more groups, it is summed in float32.
constexpr std::int64_t most_roundings = 16;

// The cost model's unit is one GEMM over the whole call. A block of n rows, or n columns, adds each
// of these constants divided by n. They come from GEMMs timed alone on an H100.
constexpr double operand_reread = 100;
constexpr double per_byte_of_sums = 100;
constexpr double collective = 200;
/// A CPU does about a tenth of the arithmetic in the time that it moves a byte.
constexpr double host_share = 0.1;

}  // namespace

BlockPlanner::BlockPlanner(const LinearCall& call, const Block& shape, Work work,
                           const Resources& resources, bool epilogue, Bytes bytes)
    : call_(call),
      shape_(shape),
      work_(work),
      sharded_(resources.communicator != nullptr),
      on_host_(resources.backend.memory() == Memory::host),
      epilogue_(epilogue),
      bytes_(std::move(bytes)) {}

Blocking BlockPlanner::whole() const {
  return {rows_per_group(shape_.rows, 1), shape_.columns, false, epilogue_};
}

void BlockPlanner::for_each_height(const std::function<void(const Blocking&)>& use) const {
  const bool rounds = call_.weight_gradient && call_.weight_gradient->matrix.type != Type::float32;
  for (std::int64_t groups = 1;; groups += 1 + groups / 16) {
    const std::int64_t rows = rows_per_group(shape_.rows, groups);
    use({rows, std::min<std::int64_t>(block_granule, shape_.columns),
         rounds && divide_up(shape_.rows, rows) > most_roundings, epilogue_});
    if (rows <= block_granule) return;
  }
}

std::size_t BlockPlanner::least_bytes() const {
  std::size_t least = bytes_(whole());
  for_each_height([&](Blocking blocking) {
    least = std::min(least, bytes_(blocking));
    // Blocks of whole rows need no carried statistics, so they may be the smallest choice.
    blocking.columns = shape_.columns;
    least = std::min(least, bytes_(blocking));
  });
  return least;
}

Blocking BlockPlanner::widened(Blocking blocking, std::size_t budget) const {
  const auto fits = [&](std::int64_t columns) {
    blocking.columns = columns;
    return bytes_(blocking) <= budget;
  };
  if (fits(shape_.columns)) return blocking;
  std::int64_t low = 0;
  for (auto high = divide_up<std::int64_t>(shape_.columns, block_granule); high - low > 1;) {
    const std::int64_t middle = (low + high) / 2;
    (fits(middle * block_granule) ? low : high) = middle;
  }
  const std::int64_t multiple = column_multiple(low * block_granule);
  blocking.columns = low * block_granule / multiple * multiple;
  if (low == 0 || reuses_first_block()) return blocking;
  const auto blocks = divide_up<std::int64_t>(shape_.columns, blocking.columns);
  blocking.columns = divide_up<std::int64_t>(shape_.columns, blocks * multiple) * multiple;
  return blocking;
}

bool BlockPlanner::reuses_first_block() const { return epilogue_ && work_.both(); }

double BlockPlanner::cost(const Blocking& blocking) const {
  const int rounds = !work_.statistics ? 0 : shape_.spec.second_round ? 2 : 1;
  const auto columns = static_cast<double>(shape_.columns);
  const auto blocks =
      static_cast<double>(divide_up<std::int64_t>(shape_.columns, blocking.columns));
  const double reused = reuses_first_block() ? static_cast<double>(blocking.columns) / columns : 0;
  const double passes = blocks <= 1 ? 1 : rounds + (work_.gradient ? 1 : 0) - reused;
  const int sources = (call_.student ? 1 : 0) + (call_.teacher ? 1 : 0);
  double per_group = operand_reread + (sharded_ ? rounds * collective : 0);
  if (const auto& sink = call_.weight_gradient) {
    const Type sums = blocking.wide_weight_gradient ? Type::float32 : sink->matrix.type;
    per_group += per_byte_of_sums * size_of(sums);
  }
  const double per_block =
      operand_reread + (call_.hidden_gradient ? per_byte_of_sums * sizeof(float) : 0);
  const double traffic =
      per_group / static_cast<double>(blocking.rows) + per_block * blocks / columns;
  return passes * sources + traffic * (on_host_ ? host_share : 1);
}

Blocking BlockPlanner::choose(std::size_t budget) const {
  Blocking best = whole();
  if (bytes_(best) <= budget) return best;
  double lowest = std::numeric_limits<double>::infinity();
  for_each_height([&](Blocking blocking) {
    blocking.columns = shape_.columns;
    if (cost(blocking) >= lowest) return;
    blocking = widened(blocking, budget);
    if (blocking.columns == 0 || cost(blocking) >= lowest) return;
    best = blocking;
    lowest = cost(blocking);
  });
  return best;
}

}  // namespace kloss::detail
