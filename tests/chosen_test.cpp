// A few columns of each row: scoring ids, a teacher that lists some, and finding the likeliest.
#include "support/compare.hpp"
#include "support/inside.hpp"
#include "support/random_problem.hpp"
#include "support/refusals.hpp"

namespace kloss::test {
namespace {

using reference::Tail;
using Kind = reference::Divergence;

void expect_stored_case(std::uint64_t seed, std::size_t rows, std::size_t vocab_size) {
  SCOPED_TRACE(testing::Message() << "seed " << seed);
  Random random(seed);
  Problem problem = random.problem(rows, vocab_size, seed % 11 == 0);
  Layout layout = random.layout();
  random.add_chosen(problem, layout);
  expect_matches_reference(problem, {layout});
}

void expect_linear_case(bool produced, std::uint64_t seed, std::size_t rows,
                        std::size_t vocab_size) {
  SCOPED_TRACE(testing::Message() << "seed " << seed);
  Random random(seed);
  auto [problem, layout] =
      random.linear_case(produced, rows, vocab_size, {vocab_size < 1000 ? 0 : 0.2, 0.3, 0.6, 1, 1});
  random.add_chosen(problem, layout);
  expect_matches_reference(problem, {layout}, produced ? producer_places() : places());
}

TEST(Chosen, MatchTheReferenceOnStoredLogits) {
  for (int seed = 0; seed < 1000 && !HasFailure(); ++seed)
    expect_stored_case(seed, seed % 50 == 0 ? 300 : seed % 7, 1 + seed % 131);
}

TEST(Chosen, MatchTheReferenceAroundEachBoundary) {
  std::uint64_t seed = 10'000;
  for (const std::size_t width : boundary_widths()) {
    for (int draw = 0; draw < 5 && !HasFailure(); ++draw) expect_stored_case(++seed, 3, width);
  }
  for (int draw = 0; draw < 6; ++draw) expect_stored_case(++seed, 2, 262144);
}

TEST(Chosen, MatchTheReferenceOnALinearLayer) {
  for (int seed = 0; seed < 700 && !HasFailure(); ++seed)
    expect_linear_case(false, seed, seed % 23, seed % 40 == 0 ? 20000 + seed : 1 + seed % 101);
}

TEST(Chosen, MatchTheReferenceFromAProducer) {
  for (int seed = 0; seed < 600 && !HasFailure(); ++seed) {
    expect_linear_case(true, seed, seed % 30 == 1 ? 257 : seed % 19,
                       seed % 30 == 0 ? 20000 + seed : 1 + seed % 401);
  }
}

/// q is (0.1, 0.2, 0.3, 0.4), and p is 0.5 and 0.25 on the last column and the first.
Problem by_hand(Tail tail, Kind kind = Kind::forward_kl) {
  return {.logits = {{0, std::log(2), std::log(3), std::log(4)}},
          .divergence = kind,
          .ids = {{3, -1, 0}},
          .teacher_log_probs = {{std::log(0.5), nan, std::log(0.25)}},
          .tail = tail};
}

void expect_by_hand(const Problem& problem, double loss, const std::vector<double>& gradient) {
  const reference::Result result = reference::evaluate(problem);
  EXPECT_NEAR(result.loss.exact, loss, 1e-9);
  for (std::size_t j = 0; j < gradient.size(); ++j)
    EXPECT_NEAR(result.gradient(0, j).exact, gradient[j], 1e-9) << j;
  expect_matches_reference(problem, main_layouts());
}

TEST(TopKTeacher, GivesEachTailAsWorkedByHand) {
  using std::log;
  const double listed = 0.5 * log(0.5 / 0.4) + 0.25 * log(0.25 / 0.1);
  expect_by_hand(by_hand(Tail::drop), listed, {-0.175, 0.15, 0.225, -0.2});
  expect_by_hand(by_hand(Tail::bucket), listed + 0.25 * log(0.5), {-0.15, 0.1, 0.15, -0.1});
  expect_by_hand(by_hand(Tail::zero), (2 * log(2 / 1.2) + log(1 / 0.3)) / 3,
                 {0.1 - 1.0 / 3, 0.2, 0.3, 0.4 - 2.0 / 3});
  expect_by_hand(by_hand(Tail::renormalize), (2 * log(2 / 2.4) + log(1 / 0.6)) / 3,
                 {0.2 - 1.0 / 3, 0, 0, 0.8 - 2.0 / 3});
  expect_by_hand(by_hand(Tail::bucket, Kind::tvd), 0.25, {-0.05, 0.1, 0.15, -0.2});
}

TEST(TopKTeacher, HasTheGradientOfItsValue) {
  for (const Tail tail : {Tail::bucket, Tail::drop, Tail::zero, Tail::renormalize}) {
    for (const Kind kind : divergences) {
      if (tail == Tail::zero && kind == Kind::reverse_kl) continue;
      const Problem problem = by_hand(tail, kind);
      for (std::size_t j = 0; j < 4; ++j) {
        const auto moved = [&](double step) {
          Problem other = problem;
          other.logits(0, j) += step;
          return reference::evaluate(other).loss.exact;
        };
        EXPECT_NEAR(reference::evaluate(problem).gradient(0, j).exact,
                    (moved(1e-6) - moved(-1e-6)) / 2e-6, 1e-8);
      }
    }
  }
}

TEST(TopKTeacher, StaysAccurateAndFiniteAsTheStudentGrowsSure) {
  for (const double lift : {10.0, 20.0, 40.0, 65.0, 80.0, 100.0, 1000.0, 1e30}) {
    for (const Kind kind : divergences) {
      Problem problem = by_hand(Tail::bucket, kind);
      problem.logits(0, 1) -= lift;
      problem.logits(0, 2) -= lift;
      const reference::Result result = reference::evaluate(problem);
      EXPECT_TRUE(std::isfinite(result.loss.exact));
      for (const auto& value : result.gradient.values) EXPECT_TRUE(std::isfinite(value.exact));
      if (kind == Kind::forward_kl && lift >= 20 && lift <= 1000) {
        EXPECT_NEAR(result.gradient(0, 2).exact, -0.25 * 0.6, 1e-8);
      }
      expect_matches_reference(problem, main_layouts());
    }
  }
}

TEST(TopKTeacher, HasNoTailClassThatOnlyRoundingWouldFill) {
  Problem problem{.logits = {{0, 0, -inf}}, .divergence = Kind::forward_kl};
  problem.ids = {{0, 1}};
  for (const double mass : {1.0, 0.99, 0.5}) {
    problem.teacher_log_probs = {{std::log(mass / 2), std::log(mass / 2)}};
    const double loss = reference::evaluate(problem).loss.exact;
    EXPECT_TRUE(mass == 0.5 ? loss == inf : std::abs(loss - mass * std::log(mass)) < 1e-12) << loss;
    expect_matches_reference(problem, main_layouts());
  }
}

TEST(TopKTeacher, DropsARowWithoutIds) {
  Problem problem{.logits = Matrix(2, 4), .labels = {{0, 1}}, .divergence = Kind::cross_entropy};
  problem.ids = {{-1, -1}, {2, -1}};
  problem.teacher_log_probs = {{nan, 7}, {0, nan}};
  problem.tail = Tail::drop;
  const reference::Result result = reference::evaluate(problem);
  EXPECT_EQ(result.count, 1);
  EXPECT_NEAR(result.loss.exact, 2 * std::log(4), 1e-12);
  expect_matches_reference(problem, main_layouts());
}

TEST(TopKTeacher, OfZeroProbabilitiesAddsNothing) {
  for (const Tail tail : {Tail::zero, Tail::renormalize}) {
    Problem problem{.logits = {{1, 2, 3}}, .divergence = Kind::jsd, .tail = tail};
    problem.ids = {{0, 2}};
    problem.teacher_log_probs = {{-inf, -inf}};
    EXPECT_EQ(reference::evaluate(problem).loss.exact, 0);
    expect_matches_reference(problem, main_layouts());
  }
}

TEST(TopKTeacher, MayGiveARowALossThatOnlyItsWeightBringsIntoRange) {
  Problem problem{.logits = Matrix(1, 3), .divergence = reference::Divergence::forward_kl};
  problem.logits.values = {0x1.8p127, -0x1.8p127, 0};
  problem.ids = {1, 1, 1};
  problem.teacher_log_probs = {1, 1, 0};
  problem.tail = reference::Tail::drop;
  problem.weights[reference::divergence] = 0.25;
  EXPECT_EQ(reference::evaluate(problem).loss.exact, 0x1.8p126);
  expect_matches_reference(problem, {{.all_outputs = false}});
}

TEST(TopKTeacher, OfAllColumnsIsTheWholeTeacher) {
  Random random(1);
  const Problem dense{.logits = random.matrix(2, 40), .teacher = random.matrix(2, 40)};
  const reference::Result top = reference::evaluate({.logits = dense.teacher, .top_count = 40});
  for (const Kind kind : divergences) {
    Problem whole = dense;
    Problem listed{.logits = dense.logits, .ids = top.top_ids, .teacher_log_probs = {2, 40}};
    whole.divergence = listed.divergence = kind;
    listed.tail = Tail::drop;
    for (std::size_t i = 0; i < 80; ++i)
      listed.teacher_log_probs.values[i] = top.top_log_probs.values[i].exact;
    EXPECT_NEAR(reference::evaluate(listed).loss.exact, reference::evaluate(whole).loss.exact,
                1e-9);
  }
}

TEST(TopKTeacher, TakesThreeGemmsWithEachTail) {
  Random random(1);
  for (const Tail tail : {Tail::bucket, Tail::drop, Tail::zero, Tail::renormalize}) {
    Problem problem{.linear = random.layer(5, 500, 16), .top_count = 8};
    const reference::Result own = reference::evaluate(problem);
    problem.divergence = Kind::forward_kl;
    problem.tail = tail;
    problem.ids = own.top_ids;
    // The student is its own teacher, so the bucket's terms cancel.
    problem.teacher_log_probs = {5, 8};
    for (std::size_t i = 0; i < 40; ++i)
      problem.teacher_log_probs.values[i] = own.top_log_probs.values[i].exact;
    const Layout layout{.type = Type::bfloat16};
    problem = rounded(problem, layout);
    for (const Place& place : producer_places()) {
      Context context = make_context(place);
      const StoredProblem stored(place.memory, problem, layout);
      stored.call(context);
      EXPECT_EQ(recomputed_blocks(context), 0);
      expect_results(problem, reference::evaluate(problem), stored.observe(), layout);
    }
  }
}

TEST(Score, AddsTheGradientsOfRepeatedIdsWithTheSameBitsEachTime) {
  Random random(1);
  Problem problem{.logits = random.matrix(40, 300),
                  .ids = {40, most_ids},
                  .log_probs_upstream = random.matrix(40, most_ids)};
  for (std::int64_t& id : problem.ids.values) id = random.pick({0, 7, 299, -1});
  expect_matches_reference(problem, main_layouts(Type::bfloat16));
  for (const Place& place : places()) EXPECT_EQ(run(place, problem), run(place, problem));
}

TEST(TopK, TakesTheLowestAmongEqualsAndPadsPastTheVocabulary) {
  const Problem problem{.logits = {{1, -inf, 3, -0.0, 3, 0, 99}}, .vocab_size = 6, .top_count = 8};
  EXPECT_EQ(reference::evaluate(problem).top_ids.values,
            (std::vector<std::int64_t>{2, 4, 0, 3, 5, 1, -1, -1}));
  expect_matches_reference(problem, {{.path = Path::forward_only}});
}

TEST(TopK, TakesRowsThatRiseFallOrStayLevel) {
  for (const std::size_t count : {1, 64, most_ids}) {
    Problem problem{.logits = Matrix(4, 40001), .top_count = count};
    for (std::size_t j = 0; j < 40001; ++j) {
      problem.logits(0, j) = static_cast<double>(j) / 1024;
      problem.logits(1, j) = -problem.logits(0, j);
      problem.logits(2, j) = j == 39000 ? 0 : -inf;
    }
    for (const Type type : logit_types)
      expect_matches_reference(problem, {{.type = type, .path = Path::forward_only}});
  }
}

TEST(TopK, FindsThemAmongManyTilesThatTieOrAreMasked) {
  Random random(1);
  for (const std::size_t count : {1, 7, 64}) {
    Problem problem{.linear = random.layer(3, 30001, 8), .top_count = count};
    for (std::size_t k = 0; k < 8; ++k) problem.linear->hidden(1, k) = 0;
    const std::vector<Layout> layouts{
        {.type = Type::bfloat16, .path = Path::forward_only},
        {.type = Type::bfloat16, .path = Path::forward_only, .budget = 0.1}};
    expect_matches_reference(problem, layouts, producer_places());
    problem.linear->bias.assign(30001, -inf);
    for (const int column : {200, 20000, 30000}) problem.linear->bias[column] = 0;
    expect_matches_reference(problem, layouts, producer_places());
  }
}

TEST(Chosen, ReportABadIdAndSpoilOnlyItsRow) {
  struct Case {
    std::int64_t id;
    const char* message;
  };
  for (const auto& [id, message] :
       {Case{4, "targets.ids holds 4 in row 1; an id must lie in [0, 4)"},
        Case{-2, "targets.ids holds -2 in row 1"},
        Case{std::int64_t{1} << 32, "holds 4294967296 in row 1"},
        Case{2, "targets.ids holds 2 more than once in row 1"}}) {
    const Problem problem{.logits = Matrix(2, 5),
                          .divergence = Kind::forward_kl,
                          .vocab_size = 4,
                          .ids = {{0, 1}, {2, id}},
                          .teacher_log_probs = Matrix(2, 2, -1)};
    for (const Place& place : places()) {
      Context context = make_context(place);
      const StoredProblem stored(place.memory, problem);
      expect_refusal(message, [&] {
        stored.call(context);
        context.check();
      });
      if (place.memory == Memory::host) {
        EXPECT_TRUE(stored.outputs_untouched());
        continue;
      }
      const Observed observed = stored.observe();
      EXPECT_TRUE(std::isnan(observed.loss.at(0)) && std::isnan(observed.log_probs.at(2)));
      EXPECT_NEAR(observed.log_probs.at(1), -std::log(4), 1e-6);
      EXPECT_EQ(std::vector(observed.gradient.begin() + 5, observed.gradient.end()),
                std::vector<double>(5));
    }
  }
}

TEST(Chosen, AreRefusedByName) {
  const auto expect_refused = [](const char* message, auto change, Path path = Path::forward_only) {
    Problem problem = by_hand(Tail::bucket);
    problem.top_count = 2;
    const Place& place = places().front();
    StoredProblem stored(place.memory, problem, {.path = path});
    change(stored);
    Context context = make_context(place);
    expect_refusal(message, [&] { stored.call(context); });
    EXPECT_TRUE(stored.outputs_untouched());
  };
  using Call = StoredProblem&;
  expect_refused("targets.ids has 1025 columns; it must have from 1 to 1024",
                 [](Call call) { call.targets.ids.extent[1] = most_ids + 1; });
  expect_refused("targets.ids has 0 columns", [](Call call) { call.targets.ids.extent[1] = 0; });
  expect_refused("outputs.top_ids has 1025 columns",
                 [](Call call) { call.outputs.top_ids.extent[1] = most_ids + 1; });
  expect_refused("targets.ids has 2 rows; it must have 1",
                 [](Call call) { call.targets.ids.extent[0] = 2; });
  expect_refused("targets.ids has rank 1", [](Call call) { call.targets.ids.rank = 1; });
  expect_refused("targets.ids is float32; it must be int32 or int64",
                 [](Call call) { call.targets.ids.type = Type::float32; });
  expect_refused("targets.teacher_log_probs has 2 columns; it must have 3, as targets.ids does",
                 [](Call call) { call.targets.teacher_log_probs.extent[1] = 2; });
  expect_refused("targets.teacher_log_probs needs targets.ids",
                 [](Call call) { call.targets.ids = {}; });
  expect_refused("targets.teacher_log_probs needs objective.divergence",
                 [](Call call) { call.objective.divergence = Divergence::none; });
  expect_refused("targets.teacher needs targets.ids to be left out",
                 [](Call call) { call.targets.teacher = std::get<Input>(call.logits); });
  expect_refused("a top-k takes only one temperature",
                 [](Call call) { call.objective.teacher_transform.scale = 2; });
  expect_refused("objective.tail to be zero or renormalize",
                 [](Call call) { call.objective.distillation_temperature = 2; });
  expect_refused("objective.tail_floor is -1", [](Call call) { call.objective.tail_floor = -1; });
  expect_refused("outputs.top_log_probs needs outputs.top_ids",
                 [](Call call) { call.outputs.top_ids = {}; });
  expect_refused(
      "outputs.top_ids needs forward and backward apart",
      [](Call call) { call.outputs.top_ids = call.outputs.log_probs; }, Path::fused);
  expect_refused(
      "saved has 16 columns; it must have 19",
      [](Call call) { call.saved.extent[1] = saved_width; }, Path::forward_then_backward);
  for (const Divergence kind : {Divergence::reverse_kl, Divergence::jsd}) {
    expect_refused("a reverse KL is infinite", [&](Call call) {
      call.objective.divergence = kind;
      call.objective.beta = 1;
      call.objective.tail = kloss::Tail::zero;
    });
  }
}

}  // namespace
}  // namespace kloss::test
