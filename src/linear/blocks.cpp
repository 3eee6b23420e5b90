#include "linear/blocks.hpp"

#include <algorithm>

namespace kloss::detail {
namespace {

/// A block that spans four of a GEMM kernel's tiles, or clusters of tiles, is rounded to whole
/// ones.
constexpr std::int64_t gemm_tile = 128;
constexpr std::int64_t gemm_cluster = 256;
/// A wide block's columns are a multiple of this. For common hidden sizes, the GEMM's tiles then
/// fill whole waves of an H100.
constexpr std::int64_t gemm_wave = 1024;
/// A tall block's rows are a multiple of this. A whole wave is no faster, and wastes more budget.
constexpr std::int64_t gemm_half_wave = gemm_wave / 2;

std::int64_t multiple_for(std::int64_t extent) {
  if (extent >= 4 * gemm_half_wave) return gemm_half_wave;
  return extent < 4 * gemm_tile      ? block_granule
         : extent < 4 * gemm_cluster ? gemm_tile
                                     : gemm_cluster;
}

}  // namespace

std::int64_t column_multiple(std::int64_t columns) {
  return columns < 4 * gemm_wave ? multiple_for(columns) : gemm_wave;
}

std::int64_t rows_per_group(std::int64_t rows, std::int64_t groups) {
  const std::int64_t share = divide_up(rows, groups);
  const std::int64_t rounded = round_up(share, multiple_for(share));
  return std::max<std::int64_t>(1, std::min(rounded, rows));
}

Matrix take_block(Arena& arena, const Blocking& blocking, Type type) {
  // Whole cache lines, unless that would waste much of a narrow block.
  const std::int64_t multiple = blocking.columns < 1024 ? 8 : 64;
  const std::int64_t pitch = round_up(blocking.columns, multiple);
  return {arena.take<char>(blocking.rows * pitch * size_of(type)), pitch, type};
}

Matrix take_hidden(Arena& arena, std::int64_t rows, const LayerBlock& layer) {
  const Type type = layer.hidden.type;
  return {arena.take<char>(rows * layer.features * size_of(type)), layer.features, type};
}

std::span<char> take_scratch(Arena& arena, const Gemm& gemm, const Blocking& blocking, Type type) {
  const std::size_t bytes = gemm.scratch_bytes(blocking.rows * blocking.columns * size_of(type));
  return {arena.take<char>(static_cast<std::int64_t>(bytes)), bytes};
}

}  // namespace kloss::detail
