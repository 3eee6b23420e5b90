#pragma once

#include "chosen/chosen_steps.hpp"
#include "linear/blocks.hpp"

namespace kloss::detail {

/// What the parts of a HeadLoop are built from.
struct HeadSetup {
  Resources resources;
  const LinearCall& call;
  ChosenSteps chosen;
  Block shape;  ///< has the call's rows, and at least its columns
  Work work;
  Blocking blocking;

  bool has_whole_rows() const { return blocking.columns >= shape.columns; }

  const Gemm& gemm() const {
    return call.skipping.reader == Skipping::device ? *resources.counted_gemm() : resources.gemm;
  }

  /// The scratch for the GEMMs on a block. Its size is the same on all ranks.
  std::span<char> take_scratch(Arena& arena, Type type) const {
    Arena other = arena;
    const std::span<char> vendors = detail::take_scratch(arena, resources.gemm, blocking, type);
    if (!call.skipping.suits_counted_gemm || !call.hidden_gradient) return vendors;
    const auto counted = detail::take_scratch(other, *resources.counted_gemm(), blocking, type);
    arena.cover(other);
    return counted.size() > vendors.size() ? counted : vendors;
  }
};

}  // namespace kloss::detail
