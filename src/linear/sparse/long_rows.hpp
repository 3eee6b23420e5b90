#pragma once

#include "linear/stored/source.hpp"

namespace kloss::detail {

/// The rows of a SparseHead that have so many chosen columns that the GEMMs are faster. All other
/// rows count as ignored here, and so are skipped.
///
/// Only the chosen logits are needed later. So any blocks will do, and none is computed twice.
class LongRows {
 public:
  /// A row is long if it has over `most_entries` on this rank. `hidden` is where SparseHead has
  /// put its own part of that gradient. This takes its memory from `arena`.
  LongRows(const HeadSetup& setup, int most_entries, const Matrix& hidden, Arena& arena);
  LongRows(const LongRows&) = delete;

  /// Writes the long rows' chosen logits.
  void compute_logits(const Block& whole, const RowMemory& memory) const;
  /// Adds the long rows' share to the layer's gradients.
  void add_gradient(const Block& whole, const RowMemory& memory) const;

 private:
  /// Calls `use` for each block of the long rows, and returns all rows in their order.
  RowGroup for_each_step(const Block& whole, const RowMemory& memory, bool for_gradient,
                         const std::function<void(const Step&)>& use) const;

  LinearCall call_;
  HeadSetup setup_;
  int most_entries_;
  RowLoop rows_;
  RowTask* tasks_;
  std::optional<BlockSource> logits_;
  Matrix gradient_;
  GradientMemory memory_;
  std::optional<LayerGradient> layer_;
};

}  // namespace kloss::detail
