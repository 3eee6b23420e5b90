// A bfloat16 student with a dense teacher, whose logits are stored as float16 distances.
#include "support/budget.hpp"
#include "support/compare.hpp"
#include "support/random_problem.hpp"
#include "support/tool_events.hpp"

namespace kloss::test {
namespace {

const Layout fused{.type = Type::bfloat16, .all_outputs = false};

void expect_random_case(std::uint64_t seed, std::size_t rows, std::size_t vocab_size) {
  SCOPED_TRACE(testing::Message() << "seed " << seed);
  Random random(seed);
  auto [problem, layout] = random.distances_case(rows, vocab_size);
  layout.budget = random.pick({0.0, 0.4, 1.0, 1.0});
  expect_matches_reference(problem, {layout}, producer_places());
}

TEST(Distances, MatchTheReferenceWhereTheyAreExact) {
  for (int seed = 0; seed < 300 && !HasFailure(); ++seed)
    expect_random_case(seed, seed % 50 == 7 ? 257 : seed % 19, 1 + seed * 3 % 401);
}

TEST(Distances, MatchTheReferenceForRowsOfSeveralSlices) {
  for (int seed = 1000; seed < 1018 && !HasFailure(); ++seed)
    expect_random_case(seed, 1 + seed % 5, seed % 3 == 0 ? 50257 : 8955 + seed % 11);
}

/// Both models have one weight. The teacher's hidden states are the student's, times 1 + noise.
Problem distillation(std::size_t rows, reference::Divergence kind, double noise) {
  Random random(1);
  const reference::Linear student{random.matrix(rows, 16, 1), random.matrix(400, 16, 1)};
  reference::Linear teacher = student;
  for (double& value : teacher.hidden.values) value *= 1 + noise * random.normal();
  const Problem problem{.divergence = kind, .linear = student, .teacher_linear = teacher};
  return rounded(problem, fused);
}

double error_by_norm(const std::vector<reference::Value>& expected,
                     const std::vector<double>& actual) {
  double errors = 0;
  double sizes = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    errors += std::pow(actual.at(i) - expected[i].exact, 2);
    sizes += std::pow(expected[i].exact, 2);
  }
  return std::sqrt(errors / sizes);
}

TEST(Distances, KeepTheLossAndNearlyTheGradientOfAFarAndANearStudent) {
  for (const auto kind : divergences) {
    for (const double noise : {0.5, 0.025}) {
      const Problem problem = distillation(1025, kind, noise);
      const reference::Result expected = reference::evaluate(problem);
      const Observed from_logits = run(places()[0], problem, fused);
      for (const Place& place : producer_places()) {
        SCOPED_TRACE(testing::Message()
                     << place.name << "; " << static_cast<int>(kind) << "; " << noise);
        const Observed observed = run(place, problem, fused);
        expect_close("loss", {expected.loss}, observed.loss);
        const auto ratio = [&](const auto& exact, std::vector<double> Observed::*gradient) {
          return error_by_norm(exact.values, observed.*gradient) /
                 error_by_norm(exact.values, from_logits.*gradient);
        };
        EXPECT_LT(ratio(expected.hidden_gradient, &Observed::hidden_gradient), 1.25);
        EXPECT_LT(ratio(expected.weight_gradient, &Observed::weight_gradient), 1.25);
      }
    }
  }
}

TEST(Distances, GiveEqualModelsExactlyZero) {
  for (const auto kind : {reference::Divergence::forward_kl, reference::Divergence::reverse_kl}) {
    const Problem problem = distillation(40, kind, 0);
    for (const Place& place : producer_places()) {
      SCOPED_TRACE(testing::Message() << place.name << "; " << static_cast<int>(kind));
      const Observed observed = run(place, problem, fused);
      EXPECT_EQ(observed.loss, std::vector{0.0});
      // A fused multiply-add leaves the rounding error of q or p, as it does with any logits.
      for (const double value : observed.hidden_gradient) EXPECT_NEAR(value, 0, 1e-8);
    }
  }
}

TEST(Distances, LeaveTheStudentsOwnTermsTheirAccuracyInEachRow) {
  Problem problem = distillation(40, reference::Divergence::jsd, 0.5);
  problem.labels = Random(2).labels(40, 400);
  problem.distillation_temperature = 2;
  const reference::Result expected = reference::evaluate(problem);
  for (const Place& place : producer_places()) {
    SCOPED_TRACE(place.name);
    StoredProblem stored(place.memory, problem, {.type = Type::bfloat16});
    stored.outputs.rows.divergence = {};
    Context context = make_context(place);
    const auto kernels = record_events([&] { stored.call(context); }).kernels;
    EXPECT_EQ(std::ranges::count(kernels, "kloss::divergence"), 1);
    context.check();
    const Observed observed = stored.observe();
    for (const auto term : {reference::cross_entropy, reference::log_sum_exp, reference::entropy})
      expect_close("a term", expected.rows[term], observed.rows[term]);
    EXPECT_EQ(observed.argmax, std::vector<double>(expected.argmax.begin(), expected.argmax.end()));
  }
}

TEST(Distances, TakeHalfTheBytesUnlessARowsOwnDivergenceIsSeen) {
  Random random(1);
  Problem problem{.linear = random.layer(64, 20000, 8)};
  problem.teacher_linear = random.layer(64, 20000, 8);
  problem.divergence = reference::Divergence::forward_kl;
  constexpr std::size_t floats = 2 * 64 * 20000 * 4;
  for (const Place& place : producer_places()) {
    const auto bytes = [&](const Layout& layout) {
      return bytes_within(1 << 30, place, StoredProblem(place.memory, problem, layout));
    };
    EXPECT_LT(bytes(fused), floats * 0.6);
    EXPECT_GT(bytes({.type = Type::bfloat16, .all_outputs = true}), floats);
    // A teacher that is only watched must not cost the other terms' gradient any accuracy.
    problem.weights[reference::divergence] = 0;
    EXPECT_GT(bytes(fused), floats);
    problem.weights[reference::divergence] = 1;
  }
}

}  // namespace
}  // namespace kloss::test
