// A bfloat16 layer whose producer stores exponentials in place of logits.
#include "support/budget.hpp"
#include "support/compare.hpp"
#include "support/inside.hpp"
#include "support/random_problem.hpp"
#include "support/refusals.hpp"
#include "support/tool_events.hpp"

namespace kloss::test {
namespace {

const Layout fused{.type = Type::bfloat16, .all_outputs = false};
const Layout split{.type = Type::bfloat16, .path = Path::forward_then_backward};
const Layout keeping{
    .type = Type::bfloat16, .path = Path::forward_then_backward, .kept = Type::bfloat16};

void expect_random_case(std::uint64_t seed, std::size_t rows, std::size_t vocab_size,
                        std::initializer_list<double> budgets) {
  SCOPED_TRACE(testing::Message() << "seed " << seed);
  const auto [problem, layout] = Random(seed).linear_case(true, rows, vocab_size, budgets);
  expect_matches_reference(problem, {layout}, producer_places());
}

TEST(Exponentials, MatchesTheReferenceForSmallShapes) {
  for (int seed = 0; seed < 600 && !HasFailure(); ++seed) {
    expect_random_case(seed, seed % 19, 1 + seed % 401, {0, 0.3, 0.6, 1, 1, 1});
  }
}

TEST(Exponentials, MatchesTheReferenceAroundEachTile) {
  std::uint64_t seed = 1000;
  for (const std::size_t rows : {63, 64, 127, 128, 129, 256, 257, 700}) {
    for (const std::size_t width : {191, 192, 193, 384, 391}) {
      if (!HasFailure()) expect_random_case(++seed, rows, width, {0.1, 0.5, 1, 1});
    }
  }
}

TEST(Exponentials, MatchesTheReferenceForRowsOfManyTiles) {
  for (int seed = 2000; seed < 2024 && !HasFailure(); ++seed) {
    expect_random_case(seed, 1 + seed % 11, seed % 3 == 0 ? 50257 : 4605 + seed % 7,
                       {0.1, 0.6, 1, 1});
  }
}

/// Feature 0 lifts column 7 alone, by `lift`.
Problem lifted(double lift, std::int64_t label, std::size_t features = 16) {
  Random random(1);
  Problem problem{.labels = random.labels(5, 500), .linear = random.layer(5, 500, features)};
  for (std::size_t j = 0; j < 500; ++j) problem.linear->weight(j, 0) = j == 7 ? 1 : 0;
  problem.linear->hidden(3, 0) = lift;
  problem.labels->at(3) = label;
  return problem;
}

/// Checks the values, and how many blocks were out of range: for a fused and a portable producer.
void expect_recomputed(const Problem& given, int if_fused, int if_portable = 0) {
  for (const Layout& layout : {fused, keeping}) {
    const Problem problem = rounded(given, layout);
    for (const Place& place : producer_places()) {
      SCOPED_TRACE(testing::Message() << place.name << "; " << layout);
      const int blocks = place.has_fused_producer ? if_fused : if_portable;
      Context context = make_context(place);
      const StoredProblem stored(place.memory, problem, layout);
      stored.call(context);
      EXPECT_EQ(recomputed_blocks(context), blocks);
      expect_results(problem, reference::evaluate(problem), stored.observe(), layout);

      // The next call starts afresh.
      StoredProblem(place.memory, lifted(0, 0), layout).call(context);
      EXPECT_EQ(recomputed_blocks(context), blocks);
    }
  }
}

TEST(Exponentials, MakesEachLogitOnceForUsualRows) {
  expect_recomputed(lifted(0, 0), 0);
  expect_recomputed(lifted(0, 0, 328), 0);
  expect_recomputed(lifted(40, 0), 0);
  expect_recomputed(lifted(60, 7), 0);
  expect_recomputed(lifted(3000, 7), 0);

  Problem untrained = lifted(0, 0);
  untrained.linear->weight = Matrix(500, 16);
  expect_recomputed(untrained, 0);

  Problem offset = lifted(0, 0);
  offset.linear->bias = std::vector<double>(500, -16384);
  expect_recomputed(offset, 0);

  Problem dropped = lifted(nan, -100);
  dropped.row_weights = {0, 1, 1, 1, 1};
  expect_recomputed(dropped, 0);
}

TEST(Exponentials, MakesABlockAgainForAHardRow) {
  expect_recomputed(lifted(64, 0), 1);
  expect_recomputed(lifted(300, 0), 1);
  expect_recomputed(lifted(-300, 7), 1);
  expect_recomputed(lifted(nan, 0), 1, 1);

  // The two terms' multiples of q cancel, which leaves no factor for the label's entry.
  Problem cancelling = lifted(0, 0);
  cancelling.weights[reference::log_sum_exp] = -1;
  expect_recomputed(cancelling, 1, 1);

  Problem faint = lifted(40, 0);
  faint.upstream = {1e-20};
  expect_recomputed(faint, 1, 1);
}

// Only the labels' entries are out of range here, and they lie in the last block of their rows.
TEST(Exponentials, MakesAllOfARowsBlocksAgainOrNone) {
  for (Layout layout : {fused, split}) {
    layout.budget = 0.5;
    for (const bool cancels : {false, true}) {
      Problem problem = rounded(lifted(0, 0), layout);
      problem.labels = std::vector<std::int64_t>(5, 499);
      problem.weights[reference::log_sum_exp] = cancels ? -1 : 0;
      for (const Place& place : producer_places()) {
        SCOPED_TRACE(testing::Message() << place.name << "; " << layout << "; " << cancels);
        const StoredProblem stored(place.memory, problem, layout);
        Context context = make_context(place, {.workspace_budget = budget_for(0.5, place, stored)});
        stored.call(context);
        // For `backward` alone, the portable producer would gain nothing, and is not used.
        const bool stores = place.has_fused_producer || layout.path == Path::fused;
        EXPECT_EQ(std::min<std::int64_t>(recomputed_blocks(context), 2), cancels && stores ? 2 : 0);
        expect_results(problem, reference::evaluate(problem), stored.observe(), layout);
      }
    }
  }
}

// The label's entry is 1 - q, which a rounded q would not tell.
TEST(Exponentials, KeepsTheGradientOfAConfidentRow) {
  const Problem problem = rounded(lifted(14, 7), fused);
  const reference::Result expected = reference::evaluate(problem);
  for (const Place& place : producer_places()) {
    const double slope = expected.hidden_gradient(3, 0).exact;
    ASSERT_LT(std::abs(slope), 0.01);
    EXPECT_NEAR(run(place, problem, fused).hidden_gradient.at(3 * 16), slope,
                std::abs(slope) / 100);
  }
}

TEST(Exponentials, RunsNoSweepAndStoresNothingForForwardAlone) {
  Random random(1);
  const Problem problem{.labels = random.labels(64, 20000), .linear = random.layer(64, 20000, 8)};
  constexpr std::size_t halves = 64 * 20000 * 2;
  for (const Place& place : producer_places()) {
    const auto bytes = [&](const Layout& layout) {
      Context context = make_context(place);
      const StoredProblem stored(place.memory, problem, layout);
      for (const std::string& label : record_events([&] { stored.call(context); }).kernels) {
        for (const char* sweep : {"host_rows", "single_read", "statistics", "gradient"})
          EXPECT_NE(label, std::string("kloss::") + sweep);
      }
      context.check();
      return context.allocated_bytes();
    };
    const std::size_t tile = place.has_fused_producer ? 0 : halves / 8;
    EXPECT_LT(bytes(fused), halves * 5 / 4 + tile);
    EXPECT_LT(bytes(keeping), halves / 4 + tile);
    if (!place.has_fused_producer) continue;
    EXPECT_LT(bytes(split), halves * 5 / 4);
    EXPECT_LT(bytes({.type = Type::bfloat16, .path = Path::forward_only}), halves / 10);
  }
}

TEST(Exponentials, LeavesWhatItCannotServeToTheSweep) {
  Problem capped = lifted(0, 0);
  capped.label_smoothing = 0.1;
  capped.transform.softcap = 30;
  Layout misaligned = fused;
  misaligned.logits.offset = 1;
  const std::pair<Problem, Layout> cases[] = {{capped, fused},
                                              {lifted(0, 0), misaligned},
                                              {lifted(0, 0, 12), fused},
                                              {lifted(0, 0), {.type = Type::float16}}};
  for (const auto& [problem, layout] : cases) {
    expect_matches_reference(problem, {layout}, producer_places());
    for (const Place& place : producer_places()) {
      Context context = make_context(place);
      const StoredProblem stored(place.memory, problem, layout);
      const auto kernels = record_events([&] { stored.call(context); }).kernels;
      EXPECT_EQ(std::count(kernels.begin(), kernels.end(), "kloss::references"), 0);
      context.check();
    }
  }
}

TEST(Kept, IsRefusedWhereItCannotBeHonoured) {
  const auto refused = [](const std::string& text, const Place& place, const Layout& layout,
                          auto spoil) {
    Context context = make_context(place);
    StoredProblem stored(place.memory, lifted(0, 0), layout);
    spoil(stored, std::get<Linear>(stored.logits).kept);
    expect_refusal(text, [&] { stored.call(context); });
    EXPECT_TRUE(stored.outputs_untouched());
  };
  refused("logits.kept is bfloat16, which needs a GPU", places()[0], keeping, [](auto&, auto&) {});
  for (const Place& place : producer_places()) {
    refused("logits.kept has 499 columns", place, keeping,
            [](auto&, Output& kept) { kept.extent[1] = 499; });
    refused("16-byte boundaries", place, keeping,
            [](auto&, Output& kept) { kept.stride[0] = 508; });
    refused("logits.kept needs forward and backward apart", place, fused,
            [](StoredProblem& c, Output& kept) {
              kept = std::get<LinearGradient>(c.gradient).weight.array;
            });
  }
}

// With a weight that has changed since, only what was kept can give the right weight gradient.
TEST(Kept, SparesBackwardItsFirstGemm) {
  std::vector<std::pair<Place, Type>> cases;
  for (const Place& place : places()) cases.emplace_back(place, Type::float32);
  for (const Place& place : producer_places()) cases.emplace_back(place, Type::bfloat16);
  for (const auto& [place, type] : cases) {
    Layout layout = keeping;
    layout.kept = type;
    layout.hidden_gradient = false;
    Problem problem = rounded(lifted(0, 0), layout);
    problem.labels = std::vector<std::int64_t>(5, 0);
    Problem changed = problem;
    for (std::size_t j = 1; j < 500; ++j) changed.linear->weight(j, 1) = 1;
    const StoredProblem c(place.memory, problem, layout);
    const StoredProblem other(place.memory, changed, layout);
    Linear later = std::get<Linear>(c.logits);
    later.weight = std::get<Linear>(other.logits).weight;
    Context context = make_context(place);
    forward(context, c.logits, c.targets, c.objective, c.outputs, c.saved);
    backward(context, later, c.targets, c.objective, c.saved, {}, c.gradient);
    context.check();
    expect_results(problem, reference::evaluate(problem), c.observe(), layout);
  }
}

}  // namespace
}  // namespace kloss::test
