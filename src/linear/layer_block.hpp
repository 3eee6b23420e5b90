// The operands of one block of a linear layer's logits.
#pragma once

#include "rows/block.hpp"
#include "rows/live_rows.hpp"

namespace kloss::detail {

class Gemm;

struct LayerBlock {
  Matrix hidden;
  Matrix weight;
  Matrix bias;  ///< absent if null. Its pitch is 0, so that every row is the bias
  int features;
  Type logit_type;  ///< float32, or the type that the logits are rounded to
  bool allow_tf32;
  LiveRows live{};  ///< the rows whose logits are needed

  LayerBlock from_column(std::int64_t column) const {
    LayerBlock part = *this;
    part.weight = weight.from(column);
    part.bias = bias.from(0, column);
    return part;
  }

  /// cuBLAS may round a product to 16 bits before it adds the bias, so such logits need a float32
  /// block on their way.
  bool needs_unrounded() const { return bias.data != nullptr && logit_type != Type::float32; }
};

}  // namespace kloss::detail
