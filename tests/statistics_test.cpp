#include <gtest/gtest.h>

#include "rows/packed_statistics.hpp"
#include "terms/divergences.hpp"

namespace kloss::detail {
namespace {

TEST(Statistics, OfTheWidestObjectiveFitWhatForwardSaves) {
  for (int kind = 0; name_of(Divergence{kind}) != nullptr; ++kind) {
    LossSpec spec{
        .labels = true, .smoothed = true, .entropy = true, .argmax = true, .moments = true};
    set_divergence(spec, Divergence{kind}, 2, 0.5);
    EXPECT_LE(word_count(spec, Fields::all), saved_width) << name_of(Divergence{kind});
    // The ranks' buffers are sized for the first round.
    EXPECT_LE(word_count(spec, Fields::second_round), word_count(spec, Fields::first_round));
  }
}

// Only a device's kernels take this form.
TEST(Cap, WithSharedReciprocalsGivesTheDifferenceOfTanhAndItsSlope) {
  LogitMap map = LogitMap::of_logits({.softcap = 30.0F});
  map.shares_reciprocals = true;
  for (const float max : {-400.0F, 0.0F, 25.0F, 249.0F, 1000.0F}) {
    const auto x = Pack<float, 8>::of([&](int i) { return max - static_cast<float>(i * i * i); });
    const auto point = MaxShift(map, max).at(x);
    for (int i = 0; i < 8; ++i) {
      const double u = x.part[i] / 30.0;
      EXPECT_NEAR(point.shifted.part[i], (std::tanh(u) - std::tanh(max / 30.0)) / 2, 3e-7);
      EXPECT_NEAR(point.slope.part[i] * std::cosh(u) * std::cosh(u), 1, 2e-5);
    }
  }
}

}  // namespace
}  // namespace kloss::detail
