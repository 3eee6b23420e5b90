#pragma once

#include "linear/head_setup.hpp"
#include "linear/hidden_gradient.hpp"
#include "linear/skipping/idle_rows.hpp"

namespace kloss::detail {

/// One block of the logits' gradient, as a StoredForm leaves it.
struct GradientValues {
  Matrix values;
  const Unscale* unscale = nullptr;
  float* factors = nullptr;  ///< if given, each row of `values` must be multiplied by its factor
};

struct GradientBlock : GradientValues {
  const RowGroup& rows;
  Range columns;
  bool last;  ///< the group's last block
};

/// What LayerGradient borrows from a StoredForm, which may have other uses for it.
struct GradientMemory {
  float* sums = nullptr;  ///< of a group's hidden gradient, from its first block to its last
  /// A group's hidden states times the rows' factors. With whole rows, it may overlap `sums`.
  Matrix scaled;
  std::span<char> scratch;

  /// Takes `sums` and `scaled`.
  void take_rows(const HeadSetup& setup, Arena& arena);
};

/// Sums blocks of the logits' gradient into the gradients of hidden, weight and bias.
class LayerGradient {
 public:
  /// `spec` is that of the rows' statistics.
  LayerGradient(const HeadSetup& setup, const LossSpec& spec, const GradientMemory& memory,
                Arena& arena);

  /// Groups come in rising order, and so do a group's blocks.
  void add(const GradientBlock& block) const;
  void finish(const Block& whole, const RowGroup& all) const;

 private:
  void add_hidden(const GradientBlock& block, const Packing& packing) const;
  void add_weight(const GradientBlock& block, const Packing& packing) const;
  void add_bias(const GradientBlock& block, const Packing& packing) const;
  /// Whether the weight's gradient needs the vendor's GEMM, although the others skip rows.
  bool is_weight_misaligned() const;

  HeadSetup setup_;
  const LinearCall& call_;
  const Backend& backend_;
  std::int64_t features_;
  GradientMemory memory_;
  IdleRows idle_rows_;
  HiddenGradient hidden_;
  Matrix weight_sums_;
  Matrix bias_sums_;
  Matrix row_factors_;  ///< in the weight's type, for the bias's gradient
};

}  // namespace kloss::detail
