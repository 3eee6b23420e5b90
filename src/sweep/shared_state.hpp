// The little that outlives a call's workspace.
#pragma once

#include "sweep/block.hpp"
#include "sweep/data_error.hpp"

namespace kloss::detail {

/// The inverse of the gradient's scale, beside the other scalars that a GEMM then reads from
/// memory.
struct Unscale {
  float factor;
  float zero;
  float one;
};

/// What a context keeps where its kernels run. It starts as zeros.
struct SharedState {
  Denominators denominators;
  Unscale unscale;
  float class_weight_scale;        ///< see ClassWeightScale
  CallSummary latest;              ///< of this rank's latest call
  unsigned arrivals;               ///< teams that have finished their rows; 0 between kernels
  bool out_of_range;               ///< of the latest rows' stored exponentials
  std::int64_t blocks_made_again;  ///< for that reason, since the context was made
};

}  // namespace kloss::detail
