#pragma once

#include "linear/layer_gradient.hpp"
#include "linear/source.hpp"
#include "sweep/sweeper.hpp"

namespace kloss::detail {

/// Materializes the logits one block at a time, and sweeps each block as it would stored logits.
///
/// If a group's columns fit in one block, each logit is computed once. With several blocks, each
/// logit is recomputed for every round and for the gradient.
class BlockedSweep {
 public:
  /// Takes its memory from `arena`. `shape` has the call's rows, and at least its columns.
  BlockedSweep(const Resources& resources, const LinearCall& call, const ChosenSteps& chosen,
               const Block& shape, Work work, const Blocking& blocking, Arena& arena);

  void run(const Block& whole, const RowMemory& memory) const;

 private:
  Block largest_block(const Block& shape) const;

  void sweep_in_one_block(const Block& whole, const RowGroup& rows) const;
  void sweep_in_several_blocks(const Block& whole, const RowGroup& rows) const;
  Block materialize(const Block& whole, const RowGroup& rows, const Range& columns) const;
  /// Calls the function of token_loss, and chooses the scale of a float16 gradient.
  void prepare_gradient(const Block& whole, const RowGroup& rows) const;
  /// Takes a block's gradient to where the caller wants it.
  void deliver_gradient(const Block& whole, const Block& block, const RowGroup& rows,
                        const Range& columns, bool last) const;

  Resources resources_;
  const LinearCall& call_;
  Work work_;
  Blocking blocking_;
  bool scales_;  ///< a float16 gradient is scaled into its range
  /// Whether `prepare_gradient` needs the statistics, which rules out a single read.
  bool needs_statistics_;
  RowLoop loop_;
  BlockSource student_;
  BlockSource teacher_;
  ChosenSteps chosen_;
  Sweeper sweeper_;
  std::optional<LayerGradient> layer_;
  Matrix gradient_;  ///< of a block whose logits are in the workspace
  std::span<char> scratch_;
};

}  // namespace kloss::detail
