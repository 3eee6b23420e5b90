#pragma once

#include "linear/blocks.hpp"

namespace kloss::detail {

/// The student's or the teacher's logits, block by block: made from a linear layer, or stored.
class BlockSource {
 public:
  /// `stored` counts if there is no `linear`.
  BlockSource(const Tools& tools, const std::optional<LinearSource>& linear, const Matrix& stored,
              bool reordered, bool weight_gradient, bool finds_kept, const Blocking& blocking,
              Arena& arena);

  /// Has the type of every block, and as little alignment as any.
  const Matrix& tile() const { return tile_; }

  /// Comes before the blocks of each group of rows.
  void start(const RowGroup& rows) const;
  /// The block is overwritten by the next.
  Matrix logits(const RowGroup& rows, const Range& columns, std::span<char> scratch) const;
  /// Holds a reordered group's hidden states. The weight's gradient may zero those of rows that
  /// have none, whose logits are meaningless from then on.
  const Matrix& hidden() const { return hidden_; }

 private:
  Tools tools_;
  std::optional<LinearSource> linear_;
  bool finds_kept_;  ///< else it fills what is to be kept
  Matrix stored_;
  Matrix tile_;
  Matrix unrounded_;  ///< where the product goes: usually the tile
  Matrix hidden_;
};

}  // namespace kloss::detail
