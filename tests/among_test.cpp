// A softmax that Targets::among restricts, from stored logits, from the GEMMs and from dot
// products.
#include "support/compare.hpp"
#include "support/inside.hpp"
#include "support/linear_answers.hpp"
#include "support/random_problem.hpp"
#include "support/refusals.hpp"

namespace kloss::test {
namespace {

using Labels = std::vector<std::int64_t>;

/// The tokens of each GEMM that a call runs on the host.
std::vector<std::int64_t> gemms_of(const Problem& problem, const Layout& layout = {}) {
  const StoredProblem stored(Memory::host, rounded(problem, layout), layout);
  Context context = make_context(places()[0]);
  return tokens_of_gemms(context, [&] { stored.call(context); });
}

TEST(Among, GivesAKnownAnswer) {
  // Columns 1 and 3 count, with q = 1/4 and 3/4. A repeat, padding and NaN elsewhere do nothing.
  Problem problem{.logits = {{nan, 0, 50, std::log(3.0)}}, .labels = Labels{3}};
  problem.label_smoothing = 0.5;
  problem.among = {{1, -1, 1}};
  for (const Place& place : places()) {
    const Observed observed = run(place, problem, {});
    expect_printed("loss", {0.75 * std::log(4 / 3.0) + 0.25 * std::log(4.0)}, observed.loss);
    expect_close("gradient", {{}, {0, 1e-7}, {}, {0, 1e-7}}, observed.gradient);
    EXPECT_EQ(observed.argmax, std::vector<double>{3});
  }
  expect_matches_reference(problem, {{}});
}

TEST(Among, MatchesTheReferenceForStoredLogits) {
  for (int seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random random(seed);
    const bool wide = seed % 10 == 0;
    Problem problem =
        random.problem(wide ? 3 : seed % 13, 1 + random.below(wide ? 9000 : 90), false);
    Layout layout = random.layout();
    random.add_among(problem, layout);
    expect_matches_reference(problem, {layout});
  }
}

TEST(Among, MatchesTheReferenceForALinearSource) {
  for (int seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random random(seed);
    const bool wide = seed % 10 == 0;
    Problem problem =
        random.exponentials_problem(wide ? 3 : seed % 37, 1 + random.below(wide ? 9000 : 90));
    Layout layout = seed % 2 == 0 ? random.linear_layout() : random.exponentials_layout();
    // The parts of a hard row's weight gradient may overflow float16.
    layout.budget = layout.type == Type::float16 ? 1 : random.pick({0.0, 0.5, 1.0});
    random.add_among(problem, layout);
    expect_matches_reference(problem, {layout});
    expect_matches_reference(problem, {layout}, producer_places());
  }
}

TEST(Among, SumsFrequentColumnsOfAnyHiddenSize) {
  for (const std::size_t features : {1, 21, 264, 1031}) {
    Random random(features);
    const std::size_t rows = features > 100 ? 300 : 2000;
    Problem problem{.labels = random.labels(rows, 40), .linear = random.layer(rows, 40, features)};
    problem.linear->bias = random.layer(40, 0, 1).hidden.values;
    problem.among = {rows, 4};
    for (std::int64_t& id : problem.among.values) id = random.below(1 + random.below(8)) - 1;
    for (const Write write : {Write::separate, Write::accumulate}) {
      expect_matches_reference(
          problem, {{.type = Type::bfloat16, .write = write}, {.write = write}}, producer_places());
    }
  }
}

/// Each third row has `count` ids, and the others have 5 and padding.
Problem ragged(Random& random, std::size_t rows, std::size_t width, std::size_t count) {
  Problem problem{.labels = random.labels(rows, width), .linear = random.layer(rows, width, 8)};
  problem.among = {rows, count, -1};
  for (std::size_t row = 0; row < rows; ++row) {
    for (std::size_t i = 0; i < (row % 3 == 1 ? count : 5); ++i)
      problem.among(row, i) = random.below(width);
  }
  return problem;
}

TEST(Among, TakesGemmsOnlyForTheRowsThatHaveManyIds) {
  using Counts = std::vector<std::int64_t>;
  Random random(0);
  EXPECT_EQ(gemms_of(ragged(random, 9, 4000, 50)), Counts{});
  const Problem problem = ragged(random, 9, 4000, 2000);
  EXPECT_EQ(gemms_of(problem), (Counts{3, 3, 3}));
  EXPECT_EQ(gemms_of(problem, {.skip_dropped_rows = false}), (Counts{9, 9, 9}));
}

TEST(Among, MatchesTheReferenceForLongAndShortRowsTogether) {
  for (int seed = 0; seed < 12 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random random(seed);
    const std::size_t rows = 257 + random.below(600);
    Problem problem = ragged(random, rows, 900, 100);
    // In one of three problems, all long rows are idle.
    for (std::size_t row = 0; row < rows; ++row)
      problem.row_weights.push_back(row % (seed % 3 == 0 ? 3 : 5) == 1 ? 0 : 1);
    if (seed % 4 == 0) problem.linear->bias = random.layer(900, 0, 1).hidden.values;
    Layout layout = seed % 4 == 3 ? random.linear_layout() : random.exponentials_layout();
    layout.kept.reset();
    layout.budget = random.pick({0.1, 0.5, 1.0});
    expect_matches_reference(problem, {layout});
  }
}

TEST(Among, ServesARenormalizedTeacherAlone) {
  for (int seed = 0; seed < 60 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random random(seed);
    const std::size_t rows = 1 + seed % 19;
    Problem problem{.linear = random.layer(rows, 3000, 16)};
    problem.divergence = divergences[seed % std::size(divergences)];
    problem.tail = reference::Tail::renormalize;
    problem.distillation_temperature = random.pick({1.0, 2.0});
    problem.teacher_log_probs = random.matrix(rows, random.pick({1, 9, 400}));
    problem.ids = {rows, problem.teacher_log_probs.columns};
    for (std::size_t i = 0; i < problem.ids.values.size(); ++i)
      problem.ids.values[i] = random.chance(0.1) ? -1 : static_cast<std::int64_t>(i * 7 % 3000);
    const Layout layout{.type = logit_types[seed % 3], .all_outputs = false};
    expect_matches_reference(problem, {layout});
    EXPECT_EQ(gemms_of(problem, layout).empty(), problem.ids.columns < 400);
  }
}

TEST(Among, RefusesWhatItCannotMean) {
  Problem problem{.logits = Matrix(2, 5), .labels = Labels{0, 1}};
  problem.among = {{1, 2}, {5, 3}};
  for (const Place& place : places()) {
    expect_refusal("targets.among holds 5 in row 1", [&] { run(place, problem, {}); });
    Problem other = problem;
    other.labels.reset();
    expect_refusal("targets.among needs targets.labels", [&] { run(place, other, {}); });
    other = problem;
    other.ids = {{1}, {1}};
    expect_refusal("targets.among needs a call without", [&] { run(place, other, {}); });
    other = problem;
    other.among = {2, most_among + 1};
    expect_refusal("it must have from 1 to 4096", [&] { run(place, other, {}); });
  }
}

}  // namespace
}  // namespace kloss::test
