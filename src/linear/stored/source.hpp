#pragma once

#include "linear/stored/form.hpp"

namespace kloss::detail {

/// A layer's hidden states, for one group of rows at a time.
class GroupHidden {
 public:
  /// Takes memory for a copy if the rows are reordered.
  GroupHidden(const HeadSetup& setup, const std::optional<LinearSource>& linear, Arena& arena);

  /// Runs first in each group.
  void start(const RowGroup& rows) const;
  LayerBlock layer(const RowGroup& rows, const Range& columns) const;

 private:
  const Backend& backend_;
  const std::optional<LinearSource>& linear_;
  Matrix copy_;
};

/// The student's or the teacher's logits, a block at a time: from a linear layer, or stored.
class BlockSource {
 public:
  static BlockSource student(const HeadSetup& setup, Arena& arena);
  static BlockSource teacher(const HeadSetup& setup, Arena& arena);

  /// The workspace for one block. It has every block's type, and no block is less aligned.
  const Matrix& buffer() const { return buffer_; }

  void start(const RowGroup& rows) const { hidden_.start(rows); }
  /// The next call overwrites the result.
  Matrix logits(const Step& step, std::span<char> scratch) const;
  /// Makes those logits the block's teacher. A stored teacher is read where it is.
  void give_to(Block& block, const Step& step, std::span<char> scratch) const;

 private:
  /// `stored` is used if there is no `linear`.
  BlockSource(const HeadSetup& setup, const std::optional<LinearSource>& linear,
              const Matrix& stored, Arena& arena);

  const Backend& backend_;
  const Gemm& gemm_;
  const std::optional<LinearSource>& linear_;
  GroupHidden hidden_;
  bool reads_kept_;  ///< `backward` finds the logits in LinearSource::kept
  Matrix stored_;
  Matrix buffer_;
  Matrix unrounded_;  ///< where the GEMM writes: `buffer_`, unless that would round twice
};

}  // namespace kloss::detail
