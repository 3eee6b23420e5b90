#pragma once

#include "linear/blocks.hpp"
#include "linear/row_loop.hpp"

namespace kloss::detail {

/// The student's or the teacher's logits, a block at a time: from a linear layer, or stored.
class BlockSource {
 public:
  /// `stored` is used if there is no `linear`. `reads_kept` says that `backward` finds the logits
  /// in LinearSource::kept; otherwise they are written there.
  BlockSource(const Resources& resources, const std::optional<LinearSource>& linear,
              const Matrix& stored, bool reordered, bool weight_gradient, bool reads_kept,
              const Blocking& blocking, Arena& arena);

  /// The workspace for one block. It has every block's type, and no block is less aligned.
  const Matrix& buffer() const { return buffer_; }
  /// A copy of the group's hidden states, if it is reordered. The weight's gradient then uses this
  /// memory, and zeroes the rows that have no gradient, whose logits no longer matter.
  const Matrix& hidden() const { return hidden_; }

  /// Runs before the first block of each group.
  void start(const RowGroup& rows) const;
  /// The next call overwrites the result.
  Matrix logits(const RowGroup& rows, const Range& columns, std::span<char> scratch) const;

 private:
  Resources resources_;
  std::optional<LinearSource> linear_;
  bool reads_kept_;
  Matrix stored_;
  Matrix buffer_;
  Matrix unrounded_;  ///< where the GEMM writes: `buffer_`, unless that would round twice
  Matrix hidden_;
};

}  // namespace kloss::detail
