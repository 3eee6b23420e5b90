// The steps around a GEMM that stores exponentials (terms/exponentials.hpp) in place of logits.
#pragma once

#include "sweep/copy_job.hpp"
#include "sweep/row_jobs.hpp"

namespace kloss::detail {

/// The bfloat16 operands of a block of logits, with rows on 16-byte boundaries.
struct LayerBlock {
  Matrix hidden;
  Matrix weight;
  Matrix bias;  ///< absent if null
  int features;
};

/// Makes each row's reference logit: its label's if this rank holds that, or else its first
/// id's, or else another column's.
struct ReferenceJob {
  Block block;
  LayerBlock layer;
  Matrix ids;
  float* references;
  SharedState* state;  ///< where it clears `out_of_range`
};

/// Turns the exponentials in the block's gradient into that gradient, up to `factors`. If any row's
/// cannot be, it sets the state's `out_of_range`.
struct ExponentialsJob {
  Block block;
  RowMemory memory;
  const float* references;
  float* factors;
  bool rewrites;  ///< every column changes, and the factors are 1
  /// Where this rank's columns end. A row's blocks share one factor, so the first checks for all.
  int end_column;
};

}  // namespace kloss::detail
