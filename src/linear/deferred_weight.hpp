// The weight gradient's GEMM, left until the upstream gradient is known. It then applies that
// factor itself, which spares a pass over the finished gradient.
#pragma once

#include "linear/resources.hpp"

namespace kloss::detail {

struct DeferredWeight {
  Product product{};  ///< its operands are in the call's workspace
  std::span<char> scratch;
  bool is_counted = false;
  const char* workspace = nullptr;  ///< where that was; null if the call has deferred nothing

  /// Writes `factor` times the gradient, whose rows past the product's get zeros. `memory` is the
  /// workspace, or a copy of it that is aligned as it was.
  void run(const Resources& resources, SharedState* state, char* memory, const Matrix& gradient,
           std::int64_t rows, const Number& factor) const;
};

/// A GEMM would turn zeros into NaN if its factor were not finite, so such a factor is kept apart.
struct SplitFactorJob {
  static constexpr const char* label = "kloss::split_factor";

  Number factor;
  SharedState* state;

  static std::int64_t count() { return 1; }

  KLOSS_INLINE void operator()(std::int64_t /*index*/) const {
    const auto value = static_cast<float>(factor.at(0));
    const bool is_finite = fabsf(value) < infinity;
    state->unscale = {is_finite ? value : 1, 0, 1};
    state->unusable_factor = is_finite ? 1 : value;
  }
};

}  // namespace kloss::detail
