#include "linear/producer/tiles.hpp"

namespace kloss::detail {
namespace {

/// A row's tiles are merged in two steps, with at most this many parts between them.
constexpr int most_folds = 24;

}  // namespace

TileRunner::TileRunner(const Resources& resources, const LayerBlock& layer, const LossSpec* spec,
                       const Blocking& blocking, bool carries, Arena& arena)
    : backend_(resources.backend),
      producer_(*resources.producer),
      tiling_(producer_.tiling(layer, blocking.rows, blocking.columns)),
      merger_(backend_, spec != nullptr ? resources.communicator : nullptr,
              {.spec = spec != nullptr ? *spec : LossSpec{}, .rows = blocking.rows}, carries,
              arena) {
  const std::int64_t words =
      spec != nullptr ? blocking.rows * word_count(*spec, Fields::first_round) : 0;
  if (spec != nullptr && spec->argmax) argmax_bounds_ = arena.take<float>(blocking.rows);
  folded_words_ =
      arena.take<std::uint32_t>(tiling_.most_tiles > most_folds ? words * most_folds : 0);
  words_ = arena.take<std::uint32_t>(words * tiling_.most_tiles);
  scratch_ = {arena.take<char>(static_cast<std::int64_t>(tiling_.scratch_bytes)),
              tiling_.scratch_bytes};
}

void TileRunner::start(const RowMemory& rows) const {
  constexpr std::uint8_t nan_byte = 0xff;
  if (argmax_bounds_ != nullptr) backend_.fill(argmax_bounds_, rows.rows * sizeof(float), nan_byte);
}

void TileRunner::run(Production production) const {
  if (production.layer.live.most == 0 || production.block.columns == 0) return;
  production.argmax_bounds = argmax_bounds_;
  producer_.run(production, tiling_, scratch_);
}

Parts TileRunner::parts(const Block& block) const {
  return {block.spec, Fields::first_round, words_, divide_up(block.columns, tiling_.columns),
          block.rows * word_count(block.spec, Fields::first_round)};
}

void TileRunner::merge(const Block& block, const RowMemory& rows, BlockPlace place) const {
  Parts tiles = parts(block);
  if (tiles.count > most_folds) {
    const int group = divide_up(tiles.count, most_folds);
    launch(backend_, FoldJob{tiles, rows.tasks, rows.rows, group, folded_words_});
    tiles.words = folded_words_;
    tiles.count = divide_up(tiles.count, group);
  }
  merger_.merge(tiles, rows, place);
}

}  // namespace kloss::detail
