// The oracle's own tests, beside the known answers: cases to redo by hand, and finite differences.
#include <gtest/gtest.h>

#include "support/random_problem.hpp"

namespace kloss::test {
namespace {

using namespace reference;
using Labels = std::vector<std::int64_t>;

const double ln2 = std::log(2.0);
const double ln3 = std::log(3.0);

TEST(Reference, GivesEachTermOfOneRow) {
  // q = [1/4, 3/4] and p = [1/2, 1/2].
  const Result result = evaluate({.logits = {{0, ln3}},
                                  .labels = Labels{0},
                                  .teacher = {{5, 5}},
                                  .divergence = reference::Divergence::forward_kl});
  EXPECT_DOUBLE_EQ(result.rows[cross_entropy][0].exact, 2 * ln2);
  EXPECT_DOUBLE_EQ(result.rows[log_prob][0].exact, -2 * ln2);
  EXPECT_DOUBLE_EQ(result.rows[log_sum_exp][0].exact, 2 * ln2);
  EXPECT_DOUBLE_EQ(result.rows[z_loss][0].exact, 4 * ln2 * ln2);
  EXPECT_NEAR(result.rows[entropy][0].exact, 2 * ln2 - 0.75 * ln3, 1e-15);
  EXPECT_NEAR(result.rows[divergence][0].exact, ln2 - 0.5 * ln3, 1e-15);
  EXPECT_NEAR(result.loss.exact, 3 * ln2 - 0.5 * ln3, 1e-15);
  EXPECT_EQ(result.argmax, Labels{1});
}

TEST(Reference, DividesTheLabelsByTheirWeightsAndTheRestByTheRows) {
  const Result result = evaluate({.logits = Matrix(3, 2),
                                  .labels = Labels{0, 1, -100},
                                  .row_weights = {1, 2, 7},
                                  .class_weights = {1, 3},
                                  .weights = {1, 1}});
  EXPECT_DOUBLE_EQ(result.reduced[cross_entropy].exact, (1 * 1 + 2 * 3) * ln2 / 4);
  EXPECT_DOUBLE_EQ(result.reduced[z_loss].exact, (1 + 2) * ln2 * ln2 / 2);
  EXPECT_EQ(result.count, 2);
  EXPECT_EQ(result.argmax, (Labels{0, 0, -1}));
}

TEST(Reference, CapsMinusInfinity) {
  const Result result = evaluate({.logits = {{-inf, 0}},
                                  .labels = Labels{0},
                                  .transform = {.scale = 3, .softcap = 2 * ln3, .temperature = 2}});
  EXPECT_DOUBLE_EQ(result.loss.exact, 2 * ln2);
}

TEST(Reference, RefusesABadLabel) {
  EXPECT_THROW(evaluate({Matrix(1, 2), Labels{2}}), std::out_of_range);
}

/// The function whose gradient the problem's upstream asks for.
double downstream(const Problem& problem) {
  const Result result = evaluate(problem);
  bool own = false;
  double total = 0;
  for (int term = 0; term < term_count; ++term) {
    for (std::size_t row = 0; row < problem.row_upstream[term].size(); ++row) {
      total += problem.row_upstream[term][row] * result.rows[term][row].exact;
      own = true;
    }
  }
  if (problem.upstream.empty()) return own ? total : result.loss.exact;
  if (problem.upstream.size() == 1) return total + problem.upstream[0] * result.loss.exact;
  for (std::size_t row = 0; row < problem.upstream.size(); ++row) {
    total += problem.upstream[row] * result.row_loss[row].exact;
  }
  return total;
}

TEST(Reference, HasTheGradientOfItsOwnValues) {
  int checked = 0;
  for (int seed = 0; seed < 400; ++seed) {
    Random random(seed);
    Problem problem = random.problem(3, 1 + random.below(6), seed % 3 != 0);
    const double value = downstream(problem);
    const Result result = evaluate(problem);
    if (!std::isfinite(value + result.reduced[log_sum_exp].exact)) continue;
    for (std::size_t i = 0; i < problem.logits.values.size(); ++i) {
      constexpr double step = 1e-5;
      const double x = problem.logits.values[i];
      problem.logits.values[i] = x + step;
      const double above = downstream(problem);
      problem.logits.values[i] = x - step;
      const double slope = (above - downstream(problem)) / (2 * step);
      problem.logits.values[i] = x;
      ASSERT_NEAR(result.gradient.values[i].exact, slope,
                  1e-7 * (1 + std::abs(slope)) + 1e-10 * std::abs(value))
          << "seed " << seed << ", element " << i;
      ++checked;
    }
  }
  EXPECT_GT(checked, 10000);
}

TEST(Reference, RoundsToNearestEven) {
  EXPECT_EQ(round_to(Format::bfloat16, 257), 256);
  EXPECT_EQ(round_to(Format::bfloat16, 259), 260);
  EXPECT_EQ(round_to(Format::float16, 65519), 65504);
  EXPECT_EQ(round_to(Format::float16, -65520), -inf);
  EXPECT_EQ(round_to(Format::float16, 0x1p-25), 0);
  EXPECT_EQ(round_to(Format::float32, 0.1), 0.1F);
}

TEST(Reference, TellsAMatchFromAMiss) {
  EXPECT_TRUE(matches({1, 1e-3}, 1.0009));
  EXPECT_FALSE(matches({1, 1e-3}, 1.0011));
  EXPECT_TRUE(matches({1, 0}, 1 + 0x1p-7, Format::bfloat16));
  EXPECT_FALSE(matches({1, 0}, 1 + 0x1p-6, Format::bfloat16));
  EXPECT_FALSE(matches({1, inf}, nan));
  EXPECT_FALSE(matches({nan, inf}, 1));
  EXPECT_FALSE(matches({inf, inf}, 3e38));
  EXPECT_FALSE(matches({1, 1}, inf));
  EXPECT_TRUE(matches({1e-31, 0}, 0));
  EXPECT_FALSE(matches({1e-29, 0}, 0));
  EXPECT_FALSE(matches({0, 0}, 1e-40));
}

}  // namespace
}  // namespace kloss::test
