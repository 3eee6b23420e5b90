#include "linear/blocking.hpp"

#include <algorithm>
#include <limits>

namespace kloss::detail {
namespace {

/// Each group of rows rounds a 16-bit weight gradient. With more groups, it is summed in float32.
constexpr std::int64_t most_roundings = 16;

/// A host's GEMMs reach full speed with this many rows. Taller blocks only add page faults and
/// cache misses. Below the least budget, a second group costs more than those faults and misses.
constexpr std::int64_t host_rows = 512;
constexpr std::size_t least_host_budget = std::size_t{64} << 20;

// The cost model's unit is one GEMM over the whole call. A block of n rows, or n columns, adds each
// of these constants divided by n. They come from GEMMs timed alone on an H100.
constexpr double operand_reread = 100;
constexpr double per_byte_of_sums = 100;
constexpr double collective = 200;
/// Moving one byte for each logit adds this, divided by the hidden size.
constexpr double per_byte_of_logits = 100;
/// For each logit, the portable producer writes 4 bytes to a float32 tile, and reads them back. Its
/// exponentials then cost as much as a block of float32 logits, so 0.1 more lets that block win.
constexpr double portable_tile_traffic = 8.1;
/// With whole rows in a block, the fused producer gives a row the same bits in any batch. Several
/// blocks of columns lose that, so they must save this much to be chosen.
constexpr double same_bits = 0.2;
/// Compared with its GEMMs, memory traffic costs a CPU about a tenth of what it costs a GPU.
constexpr double host_share = 0.1;

}  // namespace

BlockPlanner::BlockPlanner(const LinearCall& call, const Block& shape, Work work,
                           const Resources& resources, Form form, Bytes bytes)
    : call_(call),
      shape_(shape),
      work_(work),
      resources_(resources),
      on_host_(resources.backend.memory() == Memory::host),
      form_(form),
      bytes_(std::move(bytes)) {}

Blocking BlockPlanner::whole() const {
  return with_rows(rows_per_group(tallest(), 1), shape_.columns);
}

std::int64_t BlockPlanner::tallest() const {
  return call_.kept_rows() > 0 ? call_.kept_rows() : shape_.rows;
}

Blocking BlockPlanner::with_rows(std::int64_t rows, std::int64_t columns) const {
  // No group has both kept rows and others.
  const std::int64_t groups = divide_up(tallest(), rows) + divide_up(shape_.rows - tallest(), rows);
  return {rows, columns, rounds_weight_gradient() && groups > most_roundings, form_};
}

Blocking BlockPlanner::narrowest(std::int64_t rows) const {
  return with_rows(rows, needs_whole_rows()
                             ? shape_.columns
                             : std::min<std::int64_t>(block_granule, shape_.columns));
}

bool BlockPlanner::needs_whole_rows() const {
  return form_ == Form::distances || (form_ == Form::exponentials && call_.student->kept);
}

bool BlockPlanner::rounds_weight_gradient() const {
  return call_.weight_gradient && call_.weight_gradient->matrix.type != Type::float32;
}

int BlockPlanner::passes() const {
  return (!work_.statistics ? 0 : shape_.spec.second_round ? 2 : 1) + (work_.gradient ? 1 : 0);
}

std::size_t BlockPlanner::default_budget() const {
  const auto bytes_for = [&](std::int64_t rows) {
    return bytes_({std::min(rows, whole().rows), shape_.columns, false, form_});
  };
  const std::size_t budget =
      on_host_ ? std::clamp(bytes_for(host_rows), least_host_budget, device_budget) : device_budget;
  if (!rounds_weight_gradient() || !work_.both()) return budget;
  // So that no logit need be computed twice, many rows get taller groups or float32 sums, whichever
  // takes less memory.
  const std::size_t sums = sizeof(float) * shape_.columns * call_.student->features;
  return std::clamp(bytes_for(rows_per_group(shape_.rows, most_roundings)), budget, budget + sums);
}

void BlockPlanner::for_each_height(const std::function<void(const Blocking&)>& use) const {
  for (std::int64_t groups = 1;; groups += 1 + groups / 16) {
    const std::int64_t rows = rows_per_group(tallest(), groups);
    use(narrowest(rows));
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
  if (needs_whole_rows()) return {};
  std::int64_t low = 0;
  for (auto high = divide_up<std::int64_t>(shape_.columns, block_granule); high - low > 1;) {
    const std::int64_t middle = (low + high) / 2;
    (fits(middle * block_granule) ? low : high) = middle;
  }
  const std::int64_t multiple = column_multiple(low * block_granule);
  blocking.columns = low * block_granule / multiple * multiple;
  if (low == 0 || passes() > 1) return blocking;
  const auto blocks = divide_up<std::int64_t>(shape_.columns, blocking.columns);
  blocking.columns = divide_up<std::int64_t>(shape_.columns, blocks * multiple) * multiple;
  return blocking;
}

double BlockPlanner::bytes_per_logit() const {
  const auto tile = [&] { return resources_.producer->is_fused() ? 0 : portable_tile_traffic; };
  switch (form_) {
    case Form::logits:
      return 2 + 2 * size_of(call_.student ? call_.student->logit_type : Type::float32);
    case Form::exponentials: return 2 + tile();
    case Form::distances: return 6 + tile();
  }
  unreachable();
}

double BlockPlanner::cost(const Blocking& blocking) const {
  const auto columns = static_cast<double>(std::max(shape_.columns, 1));
  const auto blocks = static_cast<double>(
      divide_up<std::int64_t>(shape_.columns, std::max<std::int64_t>(blocking.columns, 1)));
  // Each pass but the first finds one block in memory.
  const bool recomputes = blocks > 1 && !call_.restricts;
  const double computed =
      1 + (passes() - 1) * (recomputes ? 1 - static_cast<double>(blocking.columns) / columns : 0);
  const double share = on_host_ ? host_share : 1;
  const int features = (call_.student ? call_.student : call_.teacher)->features;
  const int sources = (call_.student ? 1 : 0) + (call_.teacher ? 1 : 0);
  const double per_logit = 1 + share * per_byte_of_logits * bytes_per_logit() / features;
  const int rounds = passes() - (work_.gradient ? 1 : 0);
  double per_group =
      operand_reread + (resources_.communicator != nullptr ? rounds * collective : 0);
  if (const auto& sink = call_.weight_gradient) {
    const Type sums = blocking.wide_weight_gradient ? Type::float32 : sink->matrix.type;
    per_group += per_byte_of_sums * size_of(sums);
  }
  const double per_block =
      operand_reread + (call_.hidden_gradient ? per_byte_of_sums * sizeof(float) : 0);
  const double traffic =
      per_group / static_cast<double>(blocking.rows) + per_block * blocks / columns;
  const bool changes_bits = blocks > 1 && work_.statistics && form_ == Form::exponentials &&
                            resources_.producer->is_fused();
  return computed * sources * per_logit + traffic * share + (changes_bits ? same_bits : 0);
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

std::size_t with_room_above(std::size_t least, std::size_t default_budget) {
  return std::max(default_budget, least + std::min(least, device_budget));
}

}  // namespace kloss::detail
