// The little that outlives a call's workspace.
#pragma once

#include "sweep/block.hpp"

namespace kloss::detail {

/// Or a bad id or temperature.
struct BadLabel {
  enum Cause : char {
    of_label,
    of_student_temperature,
    of_teacher_temperature,
    of_id,
    of_repeated_id
  };

  bool found;
  Cause cause;
  float temperature;
  std::int64_t row;
  std::int64_t label;
  std::int64_t vocab_size;
};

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
  BadLabel bad_label;              ///< the first since the last check
  BadLabel latest_bad_label;       ///< this rank's first in the latest call
  unsigned arrivals;               ///< teams that have finished their rows; 0 between kernels
  bool out_of_range;               ///< of the latest rows' stored exponentials
  std::int64_t blocks_made_again;  ///< for that reason, since the context was made
};

}  // namespace kloss::detail
