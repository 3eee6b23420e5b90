#pragma once

#include "linear/linear_call.hpp"
#include "linear/row_order.hpp"

namespace kloss::detail {

/// One block of the logits' gradient.
struct GradientBlock {
  const RowGroup& rows;
  Range columns;
  Matrix values;
  Matrix hidden;  ///< for the weight's gradient
  const Unscale* unscale;
};

/// Sums blocks of the logits' gradient into the gradients of hidden, weight and bias.
class LayerGradient {
 public:
  /// `shape` has the call's rows, and at least its columns.
  LayerGradient(const Tools& tools, const LinearCall& call, const Block& shape,
                const Blocking& blocking, Arena& arena);

  /// Blocks come in rising order of rows, and within those of columns.
  void add(const GradientBlock& block, std::span<char> scratch) const;
  void finish_rows(const RowGroup& rows) const;
  void finish(const Block& whole, const RowOrder::Groups& groups) const;

 private:
  void write_hidden(const RowGroup& rows) const;

  Tools tools_;
  LinearCall call_;
  std::int64_t features_;
  bool sums_over_ranks_;  ///< then `hidden_sums_` holds all rows, and not one group
  bool wide_weight_;
  Matrix hidden_sums_;
  Matrix weight_sums_;
  Matrix bias_sums_;
  Matrix ones_;
};

}  // namespace kloss::detail
