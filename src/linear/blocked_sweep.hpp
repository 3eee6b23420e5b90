#pragma once

#include "linear/layer_gradient.hpp"
#include "linear/source.hpp"
#include "sweep/sweeper.hpp"

namespace kloss::detail {

/// Sweeps logits that exist only one block at a time.
///
/// Rows come in groups, and a group's columns in blocks. With one block of columns, each logit is
/// made once: these are row blocks. With several, it is made again for each pass: vocabulary
/// blocks.
class BlockedSweep {
 public:
  /// Takes its memory from `arena`. `shape` has the call's rows, and at least its columns.
  BlockedSweep(const Tools& tools, const LinearCall& call, const Chooser& chooser,
               const Block& shape, Work work, const Blocking& blocking, Arena& arena);

  void run(const Block& whole, const RowMemory& memory) const;

 private:
  Block largest_block(const Block& shape) const;

  void sweep_in_one_block(const Block& whole, const RowGroup& rows) const;
  void sweep_in_several_blocks(const Block& whole, const RowGroup& rows) const;
  Block make_block(const Block& whole, const RowGroup& rows, const Range& columns) const;
  void choose_scale(const Block& whole, const RowGroup& rows) const;
  void pass_on(const Block& whole, const Block& block, const RowGroup& rows, const Range& columns,
               bool last) const;
  void finish_stored_gradient(const Block& whole, const RowGroup& left_out) const;

  Tools tools_;
  LinearCall call_;
  Work work_;
  Blocking blocking_;
  /// A float16 gradient is scaled into its range. For some terms, only the statistics tell how far.
  bool scales_;
  bool scale_needs_statistics_;
  RowOrder order_;
  BlockSource student_;
  BlockSource teacher_;
  Chooser chooser_;
  Sweeper sweeper_;
  std::optional<LayerGradient> layer_;
  Matrix gradient_;  ///< of a block of logits that is in the workspace
  std::span<char> scratch_;
};

}  // namespace kloss::detail
