// The operands of one block of a linear layer's logits.
#pragma once

#include "rows/block.hpp"

namespace kloss::detail {

class Gemm;

struct LayerBlock {
  Matrix hidden;
  Matrix weight;
  Matrix bias;  ///< absent if null. Its pitch is 0, so that every row is the bias
  int features;
  Type logit_type;  ///< float32, or the type that the logits are rounded to
  bool allow_tf32;

  LayerBlock from_column(std::int64_t column) const {
    return {hidden, weight.from(column), bias.from(0, column), features, logit_type, allow_tf32};
  }

  /// cuBLAS may round a product to 16 bits before it adds the bias, so such logits need a float32
  /// block on their way.
  bool needs_unrounded() const { return bias.data != nullptr && logit_type != Type::float32; }
};

}  // namespace kloss::detail
