#pragma once

#include "linear/layer_gradient.hpp"
#include "rows/merger.hpp"

namespace kloss::detail {

/// Serves a linear student without a dense teacher. Its logits exist only in the GEMM's epilogue.
///
/// For the statistics alone, nothing is stored. For a gradient, the epilogue stores exponentials,
/// which equal the gradient up to a factor for each row. If whole rows do not fit, all blocks but
/// the first are recomputed. If the exponentials turn out to be out of range, a second GEMM with a
/// slower epilogue computes those rows' gradient directly.
class EpilogueSweep {
 public:
  /// Takes its memory from `arena`. `shape` has the call's rows, and at least its columns.
  EpilogueSweep(const Resources& resources, const LinearCall& call, const ChosenSteps& chosen,
                const Block& shape, Work work, const Blocking& blocking, Arena& arena);

  void run(const Block& whole, const RowMemory& memory) const;

 private:
  EpilogueProduct product(const Block& whole, const RowGroup& rows, const Range& columns,
                          Pass::Kind kind) const;
  void multiply(const EpilogueProduct& product) const;
  void statistics(const Block& whole, const RowGroup& rows) const;
  void recompute_exponentials(const Block& whole, const RowGroup& rows, const Range& columns) const;
  void gradient(const Block& whole, const RowGroup& rows, FromExponentials way) const;

  Resources resources_;
  const LinearCall& call_;
  Work work_;
  Blocking blocking_;
  bool has_exponentials_;  ///< this call stores them, or finds them in LinearSource::kept
  RowLoop loop_;
  Merger merger_;
  ChosenSteps chosen_;
  Matrix exponentials_;
  Matrix logits_;    ///< for a top-k
  Matrix gathered_;  ///< the hidden states of a reordered group
  Matrix scaled_;    ///< the hidden states times the rows' factors, for the weight's gradient
  std::uint32_t* tile_words_ = nullptr;
  std::uint32_t* folded_words_ = nullptr;
  float* references_ = nullptr;
  float* factors_ = nullptr;
  std::optional<LayerGradient> layer_;
  std::span<char> scratch_;
};

}  // namespace kloss::detail
