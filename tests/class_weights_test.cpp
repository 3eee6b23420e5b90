// Class weights anywhere in their range. A power of two rounds nothing, so one that cancels in
// the formulas leaves every bit alone.
#include <cfloat>

#include "support/compare.hpp"
#include "support/random_problem.hpp"

namespace kloss::test {
namespace {

using reference::cross_entropy;

void multiply(std::vector<double>& values, double scale) {
  for (double& value : values) value *= scale;
}

std::vector<double> sixteenths(Random& random, std::size_t count) {
  std::vector<double> weights(count);
  for (double& weight : weights) weight = (1 + random.below(31)) / 16.0;
  return weights;
}

TEST(ClassWeights, TheirScaleCancelsInAMean) {
  Random random(3);
  // Several teams search the weights, and may outnumber them.
  for (const std::size_t width : {2, 300}) {
    Problem problem{random.matrix(260, width, 3), random.labels(260, width)};
    problem.class_weights = sixteenths(random, width);
    for (const double smoothing : {0.0, 0.5}) {
      problem.label_smoothing = smoothing;
      for (const Place& place : places()) {
        const Observed usual = run(place, problem);
        for (const double scale : {0x1p-44, 0x1p-20, 0x1p47}) {
          SCOPED_TRACE(testing::Message() << place.name << ", width " << width << ", smoothing "
                                          << smoothing << ", scale " << scale);
          Problem scaled = problem;
          multiply(scaled.class_weights, scale);
          const Observed observed = run(place, scaled);
          EXPECT_EQ(observed.loss, usual.loss);
          EXPECT_TRUE(observed.gradient == usual.gradient);
        }
      }
    }
  }
}

TEST(ClassWeights, TheirScaleCancelsAgainstAFactorWithAnyOptions) {
  for (int seed = 0; seed < 90 && !HasFailure(); ++seed) {
    Random random(seed);
    const std::size_t rows = 1 + random.below(5);
    const std::size_t width = 1 + random.below(seed % 10 == 0 ? 40000 : 300);
    const bool produced = seed % 3 == 1;
    auto [problem, layout] =
        seed % 3 == 0 ? std::pair{random.problem(rows, width, seed % 2 == 0), random.layout()}
                      : random.linear_case(produced, rows, width, {0.3, 1.0});
    if (!problem.labels) continue;
    problem.class_weights = sixteenths(random, problem.vocab_size.value_or(width_of(problem)));
    problem.label_smoothing = random.pick({0.0, 0.1, 0.1});

    const double scale = random.pick({0x1p-44, 0x1p44});
    const bool mean = problem.reduction == reference::Reduction::mean && !problem.divisor;
    Problem scaled = problem;
    multiply(scaled.class_weights, scale);
    multiply(scaled.row_upstream[cross_entropy], 1 / scale);
    if (!mean) scaled.weights[cross_entropy] /= scale;

    for (const Place& place : produced ? producer_places() : places()) {
      SCOPED_TRACE(testing::Message() << "seed " << seed << "; " << place.name << "; " << layout);
      Observed observed = run(place, scaled, layout);
      multiply(observed.rows[cross_entropy], 1 / scale);
      if (!mean) multiply(observed.reduced[cross_entropy], 1 / scale);
      EXPECT_TRUE(observed == run(place, problem, layout));
    }
  }
}

TEST(ClassWeights, OneOfTheLargestLeavesAMeanItsGradient) {
  Random random(4);
  Problem problem{random.matrix(4, 50), random.labels(4, 50)};
  problem.class_weights = sixteenths(random, 50);
  problem.class_weights[problem.labels->front()] = 0x1p48;
  for (const double smoothing : {0.0, 0.1}) {
    problem.label_smoothing = smoothing;
    expect_matches_reference(problem, {{.all_outputs = false}});
  }
}

TEST(ClassWeights, ASubnormalOneStillWeighsAMaskedColumn) {
  Random random(5);
  Problem problem{random.matrix(1, 50), random.labels(1, 7)};
  problem.label_smoothing = 0.5;
  for (const double logit : {double{-FLT_MAX}, -inf}) {
    for (const double others : {1.0, 0x1p48}) {
      SCOPED_TRACE(testing::Message() << "logit " << logit << ", other weights " << others);
      problem.logits(0, 7) = logit;
      problem.class_weights.assign(50, others);
      problem.class_weights[7] = 0x1p-128;
      expect_matches_reference(problem, {{.all_outputs = false}});
    }
  }
}

}  // namespace
}  // namespace kloss::test
