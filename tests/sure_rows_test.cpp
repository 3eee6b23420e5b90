// Rows that have nearly all of their probability on the label, or on a teacher's ids.
#include <cfloat>

#include "support/compare.hpp"
#include "support/random_problem.hpp"

namespace kloss::test {
namespace {

/// The label of row i is `margins[i]` above the log-sum-exp of the other columns.
Problem sure_labels(const std::vector<double>& margins, std::size_t width) {
  Random random(width);
  Problem problem{random.matrix(margins.size(), width, 1), random.labels(margins.size(), width)};
  problem.reduction = reference::Reduction::none;
  for (std::size_t row = 0; row < margins.size(); ++row) {
    problem.logits(row, problem.labels->at(row)) =
        std::log(static_cast<double>(width)) + 0.5 + margins[row];
  }
  return problem;
}

// The reference's tolerances stop at 1e-30. Here each other column's probability is subnormal.
TEST(SureLabel, KeepsItsRelativeAccuracyDownToTheLeastNormalFloat) {
  const std::size_t width = 70001;
  const Problem given = sure_labels({-5, 0, 12, 17, 25, 40, 70, 86}, width);
  for (const Type type : {Type::float32, Type::bfloat16}) {
    for (const Layout& layout : main_layouts(type)) {
      const Problem problem = rounded(given, layout);
      const reference::Result expected = reference::evaluate(problem);
      ASSERT_GT(expected.row_loss.back().exact, FLT_MIN);
      ASSERT_LT(expected.row_loss.back().exact, 1e-36);
      for (const Place& place : places()) {
        SCOPED_TRACE(testing::Message() << place.name << "; " << layout);
        const Observed observed = run(place, problem, layout);
        for (std::size_t row = 0; row < problem.logits.rows; ++row) {
          const std::size_t at_label = row * width + problem.labels->at(row);
          EXPECT_NEAR(observed.loss[row] / expected.row_loss[row].exact, 1, 1e-4) << row;
          EXPECT_NEAR(observed.gradient[at_label] / expected.gradient.values[at_label].exact, 1,
                      type == Type::float32 ? 1e-4 : 0x1p-8)
              << row;
        }
      }
    }
  }
}

TEST(SureLabel, StaysAccurateBesideEveryOtherTerm) {
  for (int seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random random(seed);
    const std::size_t width = random.pick({2, 50, 3000, 20000});
    Problem problem = random.problem(4, width, seed % 3 == 0);
    Layout layout = random.layout();
    if (!problem.labels) continue;
    for (std::size_t row = 0; row < 4; ++row) {
      const std::int64_t label = problem.labels->at(row);
      if (label >= 0) problem.logits(row, label) += random.pick({25, 50, 100});
    }
    if (seed % 3 == 1) random.add_chosen(problem, layout);
    expect_matches_reference(problem, {layout});
  }
}

// The host flushes subnormal results, so the label's logit must reach the merge as it was stored.
TEST(SetAsideLabel, TiesWithEqualSubnormalLogits) {
  const Problem problem{Matrix(1, 4, -0x1p-130), {{3}}};
  EXPECT_EQ(reference::evaluate(problem).argmax.at(0), 0);
  expect_matches_reference(problem, main_layouts());
}

/// Feature 0 lifts the first `count` columns, by one of `lifts` in each row.
reference::Linear lifting_layer(const std::vector<double>& lifts, std::size_t width,
                                std::size_t count) {
  reference::Linear layer = Random(1).layer(lifts.size(), width, 16);
  for (std::size_t j = 0; j < width; ++j) layer.weight(j, 0) = j < count ? 1 : 0;
  for (std::size_t row = 0; row < lifts.size(); ++row) layer.hidden(row, 0) = lifts[row];
  return layer;
}

void expect_linear_matches(const Problem& problem) {
  for (const Path path : {Path::fused, Path::forward_then_backward}) {
    for (const double budget : {0.2, 1.0}) {
      const Layout layout{
          .type = Type::bfloat16, .path = path, .all_outputs = false, .budget = budget};
      expect_matches_reference(problem, {layout});
      expect_matches_reference(problem, {layout}, producer_places());
    }
  }
}

TEST(SureLabel, StaysAccurateFromALinearLayer) {
  Problem problem{.labels = std::vector<std::int64_t>(4),
                  .reduction = reference::Reduction::none,
                  .linear = lifting_layer({16, 28, 40, 64}, 1000, 1)};
  expect_linear_matches(problem);
  problem.transform.softcap = 30;
  expect_linear_matches(problem);
}

TEST(SureStudent, GivesATailItsGradientFromALinearLayer) {
  for (const double lift : {16.0, 40.0, 64.0, 256.0}) {
    Problem problem{.divergence = reference::Divergence::forward_kl,
                    .linear = lifting_layer({lift, 0}, 1000, 2),
                    .ids = {{0, 1}, {1, 0}},
                    .teacher_log_probs = {{-1, -1}, {-1, -2}}};
    expect_linear_matches(problem);
    // One label is among the ids, and one is in the tail.
    problem.labels = {{1, 500}};
    problem.label_smoothing = 0.1;
    expect_linear_matches(problem);
  }
}

}  // namespace
}  // namespace kloss::test
