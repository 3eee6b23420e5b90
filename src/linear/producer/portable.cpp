// The portable producer. The vendor's GEMM writes a narrow tile of logits, and Kokkos kernels read
// it.
#include <algorithm>

#include "chosen/gather_scatter.hpp"
#include "linear/blocks.hpp"
#include "linear/producer/portable_kernels.hpp"
#include "rows/slicing.hpp"
#include "sweep/schedule.hpp"

namespace kloss::detail {
namespace {

/// A tile has about this share of a block's columns, so it adds an eighth to the block's memory.
constexpr int tiles_per_block = 16;
/// The default budget leaves this much beside 4096 rows of a vocabulary of 128K.
constexpr std::int64_t most_tile_bytes = 64 << 20;
/// One team reduces a row of a tile.
constexpr int most_tile_columns = 8192;
static_assert(most_tile_columns <= most_slice_columns(sizeof(float)));
/// A wide tile's columns are a multiple of the widest tile of a GEMM's kernel.
constexpr int gemm_columns = 256;

class PortableProducer final : public Producer {
 public:
  PortableProducer(const Backend& backend, const Gemm& gemm, const SweepKernels& kernels)
      : backend_(backend), gemm_(gemm), kernels_(kernels) {}

  const char* name() const override { return "portable producer"; }
  bool is_fused() const override { return false; }

  Tiling tiling(const LayerBlock& layer, std::int64_t rows, std::int64_t columns) const override {
    const std::int64_t fitting = most_tile_bytes / (rows * size_of(Type::float32));
    const auto widest = std::clamp<std::int64_t>(fitting / gemm_columns * gemm_columns,
                                                 gemm_columns, most_tile_columns);
    const std::int64_t share = divide_up(std::max<std::int64_t>(columns, 1), tiles_per_block);
    const int multiple = share < gemm_columns ? DistanceJob::run_columns : gemm_columns;
    const auto width = static_cast<int>(
        std::min({round_up(share, multiple), widest, round_up(columns + 1, block_granule)}));
    Arena counter;
    lay_out(layer, {rows, width}, counter);
    return {width, std::max(tiles_per_block, static_cast<int>(divide_up(columns, widest))),
            DistanceJob::run_columns, counter.used()};
  }

  void run(const Production& production, const Tiling& tiling,
           std::span<char> scratch) const override {
    const Block& block = production.block;
    Arena arena(scratch.data());
    const Buffers buffers = lay_out(production.layer, {block.rows, tiling.columns}, arena);
    for (int first = 0; first < block.columns;) {
      Block tiles = block;
      tiles.student = buffers.logits;
      tiles.gradient = block.gradient.from(0, first);
      tiles.columns = std::min(tiling.columns, block.columns - first);
      tiles.first_column += first;
      // Each GEMM and its kernel cost some 14 µs of idle time. So while exponentials are stored, a
      // third of the remaining columns take their logits in the memory of the other two thirds.
      const int third = (block.columns - first) / 3 / tiling.columns * tiling.columns;
      const bool borrows = production.references != nullptr &&
                           buffers.logits.type == Type::float32 && third > tiling.columns;
      if (borrows) {
        tiles.columns = third;
        tiles.student = {tiles.gradient.at(0, third), block.gradient.pitch / 2, Type::float32};
      }
      tiles.width = tiles.columns;
      gemm_.compute_logits(production.layer.from_column(first), tiles.columns, tiles.student,
                           borrows ? tiles.student : buffers.unrounded, buffers.scratch);
      consume(production, tiles, first, tiling.columns);
      first += tiles.columns;
    }
  }

 private:
  /// Runs the production's pass on `tiles`, which start at the block's column `first`.
  void consume(const Production& production, const Block& tiles, int first,
               int tile_columns) const {
    Pass pass = production.pass;
    if (pass.kind == Pass::gradient) return kernels_.run(tiles, pass);
    if (const Matrix logits = production.logits.from(0, first); logits.data != nullptr)
      launch(backend_, CopyJob{{tiles.student}, {logits}, tiles.rows, tiles.columns});
    if (production.origins.values != nullptr)
      launch(backend_, DistanceJob{tiles, production.origins, first});
    if (pass.words == nullptr) return;
    pass.words += first / tile_columns * tiles.rows * word_count(tiles.spec, Fields::first_round);
    if (production.references != nullptr) {
      store_exponentials(backend_, tiles, tile_columns, pass, production.references,
                         kernels_.host_team_size);
    } else {
      kernels_.run(tiles, pass);
    }
    if (tiles.chosen.logits != nullptr) launch(backend_, GatherJob{tiles});
  }

  struct Buffers {
    Matrix logits;
    Matrix unrounded;
    std::span<char> scratch;
  };

  Buffers lay_out(const LayerBlock& layer, const Blocking& tile, Arena& arena) const {
    const Matrix logits = take_block(arena, tile, layer.logit_type);
    return {logits, layer.needs_unrounded() ? take_block(arena, tile, Type::float32) : logits,
            take_scratch(arena, gemm_, tile, Type::float32)};
  }

  const Backend& backend_;
  const Gemm& gemm_;
  const SweepKernels& kernels_;
};

}  // namespace

std::unique_ptr<Producer> make_portable_producer(const Backend& backend, const Gemm& gemm,
                                                 const SweepKernels& kernels) {
  return std::make_unique<PortableProducer>(backend, gemm, kernels);
}

}  // namespace kloss::detail
