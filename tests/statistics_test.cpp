#include <gtest/gtest.h>

#include "terms/divergences.hpp"

namespace kloss::detail {
namespace {

TEST(Statistics, OfTheWidestObjectiveFitWhatForwardSaves) {
  for (int kind = 0; name_of(Divergence{kind}) != nullptr; ++kind) {
    LossSpec spec{.labels = true, .smoothed = true, .entropy = true, .argmax = true};
    set_divergence(spec, Divergence{kind}, 2, 0.5);
    EXPECT_LE(word_count(spec, Fields::all), saved_width) << name_of(Divergence{kind});
    // The ranks' buffers are sized for the first round.
    EXPECT_LE(word_count(spec, Fields::second_round), word_count(spec, Fields::first_round));
  }
}

}  // namespace
}  // namespace kloss::detail
