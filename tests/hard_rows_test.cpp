// The kinds of input that break loss kernels, at widths around every boundary.
#include "support/hard_rows.hpp"

#include "support/compare.hpp"

namespace kloss::test {
namespace {

template <class Adjust>
void expect_at_each_width(Adjust adjust) {
  int turn = 0;
  for (const std::size_t width : boundary_widths()) {
    Problem problem = hard_rows(width);
    adjust(problem);
    expect_matches_reference(problem, main_layouts(logit_types[turn++ % 4 % 3]));
    if (testing::Test::HasFailure()) return;
  }
}

TEST(HardRows, Plain) {
  expect_at_each_width([](Problem&) {});
}

TEST(HardRows, Smoothed) {
  expect_at_each_width([](Problem& problem) {
    problem.label_smoothing = 0.1;
    problem.transform.scale = 0.5;
  });
}

TEST(HardRows, WithEntropy) {
  expect_at_each_width([](Problem& problem) { problem.weights[reference::entropy] = 0.5; });
}

TEST(HardRows, Capped) {
  expect_at_each_width([](Problem& problem) {
    problem.transform.softcap = 30;
    problem.weights[reference::z_loss] = 0.01;
  });
}

TEST(HardRows, CapsOfEveryHeight) {
  Random random(1);
  for (const double cap : {1e-3, 0.5, 8.0, 32.0, 33.0, 100.0, 1e4, 1e20}) {
    for (const double centre : {0.0, 0.5, -1.0, 3.0, -12.0, 50.0}) {
      SCOPED_TRACE(testing::Message() << "cap " << cap << ", centre " << centre);
      Problem problem{random.matrix(16, 33, 4), random.labels(16, 33)};
      for (double& x : problem.logits.values) x += centre * std::min(cap, 1e4);
      problem.transform.softcap = cap;
      expect_matches_reference(problem, main_layouts());
    }
  }
}

TEST(HardRows, ACertainLabelHasNoLossUnderACap) {
  Random random(1);
  const std::size_t rows = 20000;
  Problem problem{random.matrix(rows, 1, 10), random.labels(rows, 1)};
  problem.transform = {.scale = 1.3, .softcap = 30};
  problem.reduction = reference::Reduction::none;
  expect_matches_reference(problem, {{}, {.all_outputs = false}});
}

TEST(HardRows, AConstantChangesOnlyTheLogSumExp) {
  Random random(2);
  Problem problem{Matrix(4, 20000), random.labels(4, 20000)};
  for (double& x : problem.logits.values) x = random.below(9);
  Problem shifted = problem;
  for (double& x : shifted.logits.values) x += 0x1p23;
  for (const Place& place : places()) {
    for (const Layout& layout : main_layouts()) {
      const Observed before = run(place, problem, layout);
      const Observed after = run(place, shifted, layout);
      EXPECT_EQ(before.loss, after.loss) << place.name;
      EXPECT_TRUE(before.gradient == after.gradient) << place.name;
    }
  }
}

TEST(HardRows, ADenominatorOfZeroSilencesEverything) {
  Problem problem = hard_rows(9);
  problem.reduction = reference::Reduction::mean;
  Problem weightless = problem;
  weightless.class_weights.assign(9, 0);
  problem.divisor = 0;
  for (const Place& place : places()) {
    for (const Problem& each : {problem, weightless}) {
      const Observed observed = run(place, each);
      EXPECT_EQ(observed.loss, std::vector{0.0});
      EXPECT_EQ(observed.count, std::vector{0.0});
      EXPECT_EQ(observed.gradient, std::vector<double>(each.logits.values.size()));
    }
  }
}

}  // namespace
}  // namespace kloss::test
