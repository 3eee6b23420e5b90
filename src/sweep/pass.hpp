#pragma once

#include "rows/block.hpp"
#include "sweep/single_read_plan.hpp"

namespace kloss::detail {

/// One pass of a schedule over a block.
struct Pass {
  enum Kind {
    first_round,   ///< encodes each slice's first round in `words`, as [slice][row][word]
    second_round,  ///< encodes the second round likewise, given the first in `rows`
    gradient,      ///< writes the gradient, given `rows`
    single_read,  ///< writes `rows`, the chosen logits and the gradient; `words` is a blank mailbox
  };

  Kind kind;
  PackedStatistics* rows;
  std::uint32_t* words;
  SingleReadPlan plan{};  ///< set by SweepKernels

  KLOSS_INLINE Fields round() const {
    return kind == second_round ? Fields::second_round : Fields::first_round;
  }
};

}  // namespace kloss::detail
