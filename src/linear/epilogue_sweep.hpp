#pragma once

#include "linear/layer_gradient.hpp"
#include "sweep/chooser.hpp"
#include "sweep/merger.hpp"

namespace kloss::detail {

/// A linear student without a teacher's logits, whose own exist only in the epilogue of their GEMM.
///
/// For statistics alone that stores nothing. For a gradient it stores exponentials, which are the
/// gradient up to a factor for each row. If whole rows do not fit, all blocks but the first are
/// made a second time. If they turn out to be out of range, a slower epilogue makes those rows'
/// gradient directly.
class EpilogueSweep {
 public:
  /// Takes its memory from `arena`. `shape` has the call's rows, and at least its columns.
  EpilogueSweep(const Tools& tools, const LinearCall& call, const Chooser& chooser,
                const Block& shape, Work work, const Blocking& blocking, Arena& arena);

  void run(const Block& whole, const RowMemory& memory) const;

 private:
  EpilogueProduct product(const Block& whole, const RowGroup& rows, const Range& columns,
                          Pass::Kind kind) const;
  void multiply(const EpilogueProduct& product) const;
  void statistics(const Block& whole, const RowGroup& rows) const;
  void exponentials(const Block& whole, const RowGroup& rows, const Range& columns) const;
  void gradient(const Block& whole, const RowGroup& rows) const;

  Tools tools_;
  LinearCall call_;
  Work work_;
  Blocking blocking_;
  bool has_exponentials_;  ///< this call stores them, or finds them kept
  RowOrder order_;
  Merger merger_;
  Chooser chooser_;
  Matrix tile_;
  Matrix logits_;    ///< for a top-k
  Matrix gathered_;  ///< the hidden states of a group that has been reordered
  Matrix scaled_;    ///< and those for the weight's gradient
  std::uint32_t* tile_words_ = nullptr;
  std::uint32_t* folded_words_ = nullptr;
  float* references_ = nullptr;
  float* factors_ = nullptr;
  std::optional<LayerGradient> layer_;
  std::span<char> scratch_;
};

}  // namespace kloss::detail
