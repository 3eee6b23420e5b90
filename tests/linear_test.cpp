// The values of calls with a linear source.
#include <numeric>

#include "support/linear_answers.hpp"
#include "support/random_problem.hpp"

namespace kloss::test {
namespace {

using reference::Divergence;

std::vector<double> exact(const std::vector<reference::Value>& values) {
  std::vector<double> result(values.size());
  std::transform(values.begin(), values.end(), result.begin(), [](auto v) { return v.exact; });
  return result;
}

void expect_answer(const LinearAnswer& answer, const Observed& observed) {
  expect_printed("loss", {answer.loss}, {std::reduce(observed.loss.begin(), observed.loss.end())});
  expect_printed("hidden", answer.hidden_gradient, observed.hidden_gradient);
  expect_printed("weight", answer.weight_gradient, observed.weight_gradient);
  expect_printed("bias", answer.bias_gradient, observed.bias_gradient);
}

TEST(LinearAnswers, ComeFromTheReference) {
  for (const LinearAnswer& answer : linear_answers()) {
    SCOPED_TRACE(answer.name);
    const reference::Result result = reference::evaluate(answer.problem);
    expect_answer(answer, {.loss = {result.loss.exact},
                           .hidden_gradient = exact(result.hidden_gradient.values),
                           .weight_gradient = exact(result.weight_gradient.values),
                           .bias_gradient = exact(result.bias_gradient)});
  }
}

TEST(LinearAnswers, ComeFromEveryBackEndAndSchedule) {
  for (const LinearAnswer& answer : linear_answers()) {
    for (const Layout& layout : linear_layouts(answer.type)) {
      for (const Place& place : places()) {
        SCOPED_TRACE(testing::Message() << answer.name << "; " << place.name << "; " << layout);
        expect_answer(answer, run(place, answer.problem, layout));
      }
    }
    expect_matches_reference(answer.problem, linear_layouts(answer.type));
  }
}

TEST(LinearReference, HasTheSlopesOfItsLoss) {
  Random random(1);
  Problem problem{.labels = random.labels(3, 5),
                  .weights = {1, 0.1, 0, 0, 0.3, 1},
                  .divergence = Divergence::jsd,
                  .linear = random.layer(3, 5, 4),
                  .teacher_linear = random.layer(3, 5, 2)};
  problem.linear->bias = random.vector(5, -1, 1);
  const reference::Result result = reference::evaluate(problem);
  const auto expect_slopes = [&](std::vector<double>& inputs, const auto& slopes) {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const auto loss_at = [&](double step) {
        const double former = std::exchange(inputs[i], inputs[i] + step);
        const double loss = reference::evaluate(problem).loss.exact;
        inputs[i] = former;
        return loss;
      };
      EXPECT_NEAR(slopes.at(i).exact, (loss_at(1e-5) - loss_at(-1e-5)) / 2e-5, 1e-8);
    }
  };
  expect_slopes(problem.linear->hidden.values, result.hidden_gradient.values);
  expect_slopes(problem.linear->weight.values, result.weight_gradient.values);
  expect_slopes(problem.linear->bias, result.bias_gradient);
}

void expect_random_case(std::uint64_t seed, std::size_t rows, std::size_t vocab_size,
                        std::initializer_list<double> budgets) {
  SCOPED_TRACE(testing::Message() << "seed " << seed);
  const auto [problem, layout] = Random(seed).linear_case(false, rows, vocab_size, budgets);
  expect_matches_reference(problem, {layout});
}

TEST(LinearCases, MatchTheReferenceForSmallShapes) {
  for (int seed = 0; seed < 500 && !HasFailure(); ++seed) {
    expect_random_case(seed, seed % 43, 1 + seed % 71, {0, 0.1, 0.3, 0.6, 1});
  }
}

TEST(LinearCases, MatchTheReferenceForManyRows) {
  for (int seed = 1000; seed < 1030 && !HasFailure(); ++seed) {
    expect_random_case(seed, 500 + 13 * (seed % 30), 67 + seed % 30, {0.02, 0.1, 0.3, 0.6, 1});
  }
}

TEST(LinearCases, MatchTheReferenceForRowsOfSeveralSlices) {
  for (int seed = 2000; seed < 2030 && !HasFailure(); ++seed) {
    expect_random_case(seed, 1 + seed % 19,
                       seed % 3 == 0 ? 50257 : slice_width(sizeof(float)) - 2 + seed % 5,
                       {0.1, 0.6, 1});
  }
}

TEST(LinearCases, TakeTheUsualOptionsInEachTypeAndSchedule) {
  Random random(1);
  const Problem problem{.labels = random.labels(17, 20000), .linear = random.layer(17, 20000, 16)};
  for (const Type type : logit_types) {
    for (const bool rounds : {false, true}) {
      Problem variant = problem;
      variant.linear->round_logits = rounds;
      expect_matches_reference(variant, {{.type = type, .all_outputs = false},
                                         {.type = type, .all_outputs = false, .budget = 0.55},
                                         {.type = type, .all_outputs = false, .budget = 0.1}});
    }
  }
}

// With a mean over a million rows, a typical element of the logits' gradient is 1e-10.
TEST(LinearCases, LoseNoFloat16GradientToUnderflow) {
  Random random(1);
  const Problem problem{
      .labels = random.labels(9, 5000), .divisor = 1e6, .linear = random.layer(9, 5000, 8)};
  for (Layout layout : linear_layouts(Type::float16)) {
    layout.wide_gradients = true;
    if (layout.budget == 0) layout.budget = 0.2;
    expect_matches_reference(problem, {layout});
    const std::vector<double> gradient = run(places().back(), problem, layout).weight_gradient;
    EXPECT_LT(std::count(gradient.begin(), gradient.end(), 0.0), 50);
  }
}

// Unscaled, the weight's gradient would pass float16's 65504 after 128 rows.
TEST(LinearCases, ApplyTheDivisorInsideTheSums) {
  const Problem problem{.labels = std::vector<std::int64_t>(4096, 1),
                        .linear = reference::Linear{Matrix(4096, 1, 1024), Matrix(2, 1)}};
  for (const Layout& layout : linear_layouts(Type::float16)) {
    for (const Place& place : places()) {
      EXPECT_EQ(run(place, problem, layout).weight_gradient, (std::vector{512.0, -512.0}));
    }
  }
}

// The first row adds 256 to the weight's gradient and all others 32. There bfloat16 has a spacing
// of 2, so in 32 parts or more those would vanish.
TEST(LinearCases, RoundASixteenBitWeightGradientInFewParts) {
  Problem problem{.labels = std::vector<std::int64_t>(1024, 1),
                  .row_weights = std::vector<double>(1024, 1.0 / 16),
                  .reduction = reference::Reduction::sum,
                  .linear = reference::Linear{Matrix(1024, 1, 1), Matrix(2, 1)}};
  problem.row_weights[0] = 512;
  for (const double budget : {0.0, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2, 0.5}) {
    for (const Place& place : places()) {
      const Observed observed = run(place, problem, {.type = Type::bfloat16, .budget = budget});
      EXPECT_NEAR(observed.weight_gradient.at(0), 288, 8) << place.name << ", budget " << budget;
    }
  }
}

TEST(LinearCases, LeaveOutPaddingAndMaskedColumns) {
  Random random(1);
  Problem problem{
      .labels = random.labels(9, 20), .vocab_size = 20, .linear = random.layer(9, 24, 3)};
  problem.linear->bias = std::vector<double>(24, 0.5);
  problem.linear->bias[3] = -inf;
  problem.linear->bias[22] = problem.linear->weight(21, 1) = nan;
  for (const Type type : logit_types) expect_matches_reference(problem, linear_layouts(type));
}

TEST(LinearCases, GiveZerosForADenominatorOfZeroWhateverTheRowsHold) {
  Problem problem{.labels = std::vector<std::int64_t>{0, 1},
                  .divisor = 0,
                  .linear = reference::Linear{{{1}, {nan}}, {{2}, {inf}}, {0, 0}}};
  expect_matches_reference(problem, linear_layouts(Type::float32));
  problem.divisor.reset();
  problem.mask = {false, false};
  expect_matches_reference(problem, linear_layouts(Type::float16));
}

TEST(LinearCases, GiveTheSameBitsEveryTime) {
  for (int seed = 0; seed < 10; ++seed) {
    Random random(seed);
    const Problem problem = random.linear_problem(70, 3000);
    Layout layout = random.linear_layout();
    layout.budget = 0.4;
    for (const Place& place : places()) {
      EXPECT_TRUE(run(place, problem, layout) == run(place, problem, layout)) << seed;
    }
  }
}

}  // namespace
}  // namespace kloss::test
