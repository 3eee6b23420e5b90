#pragma once

#include "linear/linear_call.hpp"
#include "linear/row_loop.hpp"

namespace kloss::detail {

/// One block of the logits' gradient, as a StoredForm leaves it.
struct GradientValues {
  Matrix values;
  Matrix hidden;  ///< room for a copy of the rows' hidden states, for the weight's GEMM
  const Unscale* unscale = nullptr;
  float* factors = nullptr;  ///< if given, each row of `values` must be multiplied by its factor
};

struct GradientBlock : GradientValues {
  const RowGroup& rows;
  Range columns;
  bool last;  ///< the group's last block
};

/// Sums blocks of the logits' gradient into the gradients of hidden, weight and bias.
class LayerGradient {
 public:
  /// Whether the hidden gradient is summed one group of rows at a time, in `group_sums`. That
  /// memory may be reused from a group's last hidden GEMM until the next group's first.
  static bool sums_by_group(const Resources& resources, const LinearCall& call) {
    return call.hidden_gradient && (resources.communicator == nullptr || call.partial_hidden);
  }

  /// `shape` has the call's rows, and at least its columns.
  LayerGradient(const Resources& resources, const LinearCall& call, const Block& shape,
                const Blocking& blocking, float* group_sums, Arena& arena);

  /// Groups come in rising order, and so do a group's blocks.
  void add(const GradientBlock& block, std::span<char> scratch) const;
  void finish(const Block& whole, const RowLoop::Split& split) const;

 private:
  void finish_hidden(const GradientBlock& block, const Number& factors) const;
  void write_hidden(const RowGroup& rows, const Number& factors) const;

  Resources resources_;
  const LinearCall& call_;
  std::int64_t features_;
  bool sums_over_ranks_;  ///< then `hidden_sums_` holds all rows, and not one group
  bool wide_weight_;
  Matrix hidden_sums_;
  Matrix weight_sums_;
  Matrix bias_sums_;
  Matrix row_factors_;  ///< in the weight's type, for the bias's gradient
};

}  // namespace kloss::detail
