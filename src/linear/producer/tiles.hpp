#pragma once

#include "linear/blocks.hpp"
#include "rows/merger.hpp"

namespace kloss::detail {

/// Runs the context's producer, and merges the statistics of its tiles.
class TileRunner {
 public:
  /// `spec` is that of the statistics, or null if there are none.
  TileRunner(const Resources& resources, const LayerBlock& layer, const LossSpec* spec,
             const Blocking& blocking, bool carries, Arena& arena);

  const Tiling& tiling() const { return tiling_; }
  /// Where a production's statistics go.
  std::uint32_t* words() const { return words_; }

  /// Runs before a group's first production.
  void start(const RowMemory& rows) const;
  void run(Production production) const;
  /// The statistics that the latest production left, one part for each tile.
  Parts parts(const Block& block) const;
  void merge(const Block& block, const RowMemory& rows, BlockPlace place) const;

 private:
  const Backend& backend_;
  const Producer& producer_;
  Tiling tiling_;
  Merger merger_;
  float* argmax_bounds_ = nullptr;
  std::uint32_t* folded_words_[2]{};
  std::uint32_t* words_ = nullptr;
  std::span<char> scratch_;
};

}  // namespace kloss::detail
