#include "linear/producer/tiles.hpp"

namespace kloss::detail {
namespace {

/// A thread waits for memory at each part that it merges. So a row's tiles are folded by these
/// counts in turn, for as long as there are more than `most_parts`.
constexpr int folds[] = {12, 8};
constexpr int most_parts = 24;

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
  int parts = tiling_.most_tiles;
  for (std::size_t step = 0; step < std::size(folds) && parts > most_parts; ++step) {
    parts = divide_up(parts, folds[step]);
    folded_words_[step] = arena.take<std::uint32_t>(words * parts);
  }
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
  return Parts::of(block, Fields::first_round, words_, divide_up(block.columns, tiling_.columns));
}

void TileRunner::merge(const Block& block, const RowMemory& rows, BlockPlace place) const {
  Parts tiles = parts(block);
  for (std::size_t step = 0; step < std::size(folds) && tiles.count > most_parts; ++step) {
    launch(backend_, FoldJob{tiles, rows.tasks, rows.rows, folds[step], folded_words_[step]});
    tiles.words = folded_words_[step];
    tiles.count = divide_up(tiles.count, folds[step]);
  }
  merger_.merge(tiles, rows, place);
}

}  // namespace kloss::detail
