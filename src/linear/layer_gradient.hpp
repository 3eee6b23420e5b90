#pragma once

#include "linear/linear_call.hpp"
#include "linear/row_order.hpp"

namespace kloss::detail {

/// One block of the logits' gradient.
struct GradientBlock {
  const RowGroup& rows;
  Range columns;
  bool last;  ///< of these rows
  Matrix values;
  Matrix hidden;  ///< room for the rows' hidden states, as the weight's gradient takes them
  const Unscale* unscale = nullptr;
  float* factors = nullptr;  ///< if given, each row's values are yet to be multiplied by its own
};

/// Sums blocks of the logits' gradient into the gradients of hidden, weight and bias.
class LayerGradient {
 public:
  /// Whether the hidden gradient is summed one group of rows at a time, in `group_sums`. That
  /// memory is free between groups, and once the last block's hidden gradient is written.
  static bool sums_by_group(const Tools& tools, const LinearCall& call) {
    return call.hidden_gradient && (tools.communicator == nullptr || call.partial_hidden);
  }

  /// `shape` has the call's rows, and at least its columns.
  LayerGradient(const Tools& tools, const LinearCall& call, const Block& shape,
                const Blocking& blocking, float* group_sums, Arena& arena);

  /// Blocks come in rising order of rows, and within those of columns.
  void add(const GradientBlock& block, std::span<char> scratch) const;
  void finish(const Block& whole, const RowOrder::Groups& groups) const;

 private:
  void finish_hidden(const GradientBlock& block, const Number& factors) const;
  void write_hidden(const RowGroup& rows, const Number& factors) const;

  Tools tools_;
  LinearCall call_;
  std::int64_t features_;
  bool sums_over_ranks_;  ///< then `hidden_sums_` holds all rows, and not one group
  bool wide_weight_;
  Matrix hidden_sums_;
  Matrix weight_sums_;
  Matrix bias_sums_;
  Matrix row_factors_;  ///< in the weight's type, for the bias's gradient
};

}  // namespace kloss::detail
