// A mistake on one rank is the same error on all, and none hangs.
#include <functional>
#include <kloss/mpi.hpp>

#include "ranks/split.hpp"
#include "support/refusals.hpp"

namespace kloss::test {
namespace {

using Labels = std::vector<std::int64_t>;

bool is_last() { return world_rank() == world_size() - 1; }
std::string last_rank() { return "rank " + std::to_string(world_size() - 1); }

Range own_four() { return {std::size_t{4} * world_rank(), 4}; }
Problem own_problem() { return {Matrix(3, 4), Labels{0, 1, 2}}; }

void refused_everywhere(const std::string& text, const std::function<void()>& action) {
  EXPECT_TRUE(same_on_all_ranks(expect_refusal(text, action)));
}

void set_up_refused(const std::string& text, const std::function<void(Shard&)>& spoil) {
  for (const ShardedPlace& place : sharded_places()) {
    ContextOptions options = sharded(place.communicator, own_four());
    spoil(*options.shard);
    refused_everywhere(text, [&] { make_context(place, options); });
  }
}

void expect_working(const ShardedPlace& place, Context& context) {
  const StoredProblem stored(place.memory, own_problem());
  stored.call(context);
  context.check();
  EXPECT_NEAR(stored.observe().loss.at(0), std::log(4 * world_size()), 1e-6);
}

Context checking_context(const ShardedPlace& place, std::optional<std::size_t> budget = {}) {
  ContextOptions options = sharded(place.communicator, own_four(), {.workspace_budget = budget});
  options.shard->check_calls = true;
  return make_context(place, options);
}

/// The last rank alone makes the mistake.
void call_refused(const std::string& text, const std::function<void(StoredProblem&)>& spoil) {
  for (const ShardedPlace& place : sharded_places()) {
    Context context = checking_context(place);
    StoredProblem stored(place.memory, own_problem(), {.all_outputs = false});
    if (is_last()) spoil(stored);
    refused_everywhere(text, [&] { stored.call(context); });
    EXPECT_TRUE(stored.outputs_untouched());
    expect_working(place, context);
  }
}

TEST(ShardMistakes, InTheRangesAreFoundAtSetUp) {
  const std::string end = std::to_string(4 * world_size() - 4);
  set_up_refused("no rank holds the columns [" + end,
                 [](Shard& s) { s.start += is_last() ? 1 : 0; });
  set_up_refused(last_rank() + " has shard.start " + end + " and shard.width -1",
                 [](Shard& s) { s.width = is_last() ? -1 : 4; });
  set_up_refused("must lie in [0, 1073741824)", [](Shard& s) { s.width = std::int64_t{1} << 62; });
  set_up_refused("no rank holds any column", [](Shard& s) { s.width = 0; });
  set_up_refused("shard.communicator is null", [](Shard& s) { s.communicator = nullptr; });
  if (world_size() == 1) return;
  set_up_refused("ranks 0 and 1 both hold column 0", [](Shard& s) { s.start = 0; });
  set_up_refused("shard.check_calls differs between rank 0 and " + last_rank(),
                 [](Shard& s) { s.check_calls = is_last(); });
}

TEST(ShardMistakes, InTheVocabularySizeNeedNoCollective) {
  for (const ShardedPlace& place : sharded_places()) {
    Context context = make_context(place, sharded(place.communicator, own_four()));
    StoredProblem stored(place.memory, own_problem());
    stored.objective.vocab_size = 17;
    refused_everywhere("the width of the logits over all ranks", [&] { stored.call(context); });
  }
}

TEST(ShardMistakes, InOneRanksArgumentsAreFoundOnRequest) {
  call_refused("logits has 3 columns; it must have 4, which is shard.width (on " + last_rank(),
               [](StoredProblem& c) { std::get<Input>(c.logits).extent[1] = 3; });
  call_refused("objective.label_smoothing is 2",
               [](StoredProblem& c) { c.objective.label_smoothing = 2; });
  if (world_size() == 1) return;
  call_refused("objective.vocab_size is 3", [](StoredProblem& c) { c.objective.vocab_size = 3; });
  call_refused(
      "on rank 0 objective.z_weight is 0, but on " + last_rank() + " objective.z_weight is 0.5",
      [](StoredProblem& c) { c.objective.z_weight = 0.5; });
  call_refused("the row count of logits is 2", [](StoredProblem& c) {
    std::get<Input>(c.logits).extent[0] = 2;
    std::get<Destination>(c.gradient).array.extent[0] = 2;
    c.targets.labels.extent[0] = 2;
  });
  call_refused("targets.labels is absent", [](StoredProblem& c) { c.targets.labels = {}; });
}

TEST(ShardMistakes, InWhatTheArraysHoldAreFoundOnRequest) {
  if (world_size() == 1) return;
  const auto differ = [](const std::string& text, const std::function<void(Problem&)>& spoil) {
    Problem problem{.logits = Matrix(3000, 4),
                    .labels = Labels(3000),
                    .mask = std::vector<bool>(3000, true),
                    .row_weights = std::vector<double>(3000, 1),
                    .class_weights = std::vector<double>(4 * world_size(), 1)};
    if (is_last()) spoil(problem);
    for (const ShardedPlace& place : sharded_places()) {
      Context context = checking_context(place);
      // Neither their type nor their stride matters.
      const StoredProblem stored(
          place.memory, problem,
          {.index_type = is_last() ? Type::int32 : Type::int64,
           .vectors = {.gap = is_last() && place.memory == Memory::host ? 2 : 0}});
      refused_everywhere("but on " + last_rank() + " " + text, [&] { stored.call(context); });
      EXPECT_TRUE(stored.outputs_untouched());
      expect_working(place, context);
    }
  };
  differ("targets.labels holds 3 in row 2999", [](Problem& p) { p.labels->back() = 3; });
  differ("targets.mask holds 0 in row 7", [](Problem& p) { p.mask[7] = false; });
  differ("targets.row_weights holds 0.5 in row 0", [](Problem& p) { p.row_weights[0] = 0.5; });
  differ("targets.class_weights holds 2 in row 5", [](Problem& p) { p.class_weights[5] = 2; });
  // The table's last fields, after thousands of lines.
  differ("upstream.rows.entropy is given",
         [](Problem& p) { p.row_upstream[reference::entropy] = p.row_weights; });
}

TEST(ShardMistakes, ThatWouldGiveAWrongLossAreFoundByDefault) {
  if (world_size() == 1) return;
  const auto differ = [](const std::string& what, const std::function<void(Problem&)>& spoil) {
    Problem problem{.logits = Matrix(300, 4),
                    .labels = Labels(300),
                    .mask = std::vector<bool>(300, true),
                    .row_weights = std::vector<double>(300, 1),
                    .divisor = 300,
                    .ids = {300, 1}};
    problem.labels->at(5) = 1;
    if (is_last()) spoil(problem);
    for (const ShardedPlace& place : sharded_places()) {
      Context context = make_context(place, sharded(place.communicator, own_four()));
      const StoredProblem stored(place.memory, problem, {.scalars_in_memory = true});
      refused_everywhere(
          "ranks 0 and " + std::to_string(world_size() - 1) + " have different " + what, [&] {
            stored.call(context);
            context.check();
          });
      EXPECT_TRUE(place.memory == Memory::host ? stored.outputs_untouched()
                                               : std::isnan(stored.observe().loss.at(0)));
      expect_working(place, context);
    }
  };
  differ("labels or masks", [](Problem& p) { p.labels->back() = 3; });
  differ("labels or masks", [](Problem& p) { std::swap(p.labels->at(5), p.labels->at(200)); });
  differ("labels or masks", [](Problem& p) { p.mask[7] = false; });
  differ("ids", [](Problem& p) { p.ids(299, 0) = 1; });
  differ("weights", [](Problem& p) { p.row_weights[0] = 0.5; });
  differ("weights, temperatures, divisors", [](Problem& p) { p.divisor = 299; });
  differ("options", [](Problem& p) { p.transform.temperature = 2; });
}

TEST(ShardMistakes, ThatChangeAMessagesSizeAreFoundByMpi) {
  if (world_size() == 1) return;
  const ShardedPlace& place = sharded_places().front();
  Context context = make_context(place, sharded(place.communicator, own_four()));
  Problem problem = own_problem();
  if (is_last()) problem.label_smoothing = 0.1;
  const StoredProblem stored(place.memory, problem);
  refused_everywhere("the ranks disagree", [&] { stored.call(context); });
  expect_working(place, context);
}

TEST(Shards, MayHoldAnythingInARowThatAllDrop) {
  Problem problem = own_problem();
  problem.mask = {true, false, true};
  problem.labels->at(1) = world_rank();
  problem.row_weights = {1, is_last() ? nan : 2, 1};
  for (const ShardedPlace& place : sharded_places()) {
    const Observed observed = run(place, problem, {}, sharded(place.communicator, own_four()));
    EXPECT_NEAR(observed.loss.at(0), std::log(4 * world_size()), 1e-6);
  }
}

TEST(ShardMistakes, InTheOrderOfCallsAreFoundOnRequest) {
  if (world_size() == 1) return;
  for (const ShardedPlace& place : sharded_places()) {
    Context context = checking_context(place);
    Context other = checking_context(place, 1 << 20);
    const StoredProblem c(place.memory, own_problem(), {.path = Path::forward_then_backward});
    const auto first = [&] {
      forward(context, c.logits, c.targets, c.objective, c.outputs, c.saved);
    };
    const auto last_rank_alone = [&](const std::string& text, const std::function<void()>& strays) {
      first();
      refused_everywhere("but on " + last_rank() + " " + text, [&] {
        is_last() ? strays()
                  : backward(context, c.logits, c.targets, c.objective, c.saved, {}, c.gradient);
      });
      expect_working(place, context);
    };
    last_rank_alone("the call is forward", first);
    last_rank_alone("a context is being made", [&] { checking_context(place); });
    last_rank_alone("the workspace budget is 1048576", [&] {
      backward(other, c.logits, c.targets, c.objective, c.saved, {}, c.gradient);
    });
  }
}

TEST(ShardMistakes, InALabelAreReportedOnAllRanks) {
  for (const bool everywhere : {true, false}) {
    Problem problem = own_problem();
    if (everywhere || is_last()) problem.labels->at(1) = 16;
    for (const ShardedPlace& place : sharded_places()) {
      Context context = make_context(place, sharded(place.communicator, own_four()));
      const StoredProblem stored(place.memory, problem);
      refused_everywhere("targets.labels holds 16 in row 1", [&] {
        stored.call(context);
        context.check();
      });
      if (place.memory == Memory::host) {
        EXPECT_TRUE(stored.outputs_untouched());
      } else {
        const Observed observed = stored.observe();
        EXPECT_TRUE(std::isnan(observed.loss.at(0)));
        for (int j = 4; j < 8; ++j) EXPECT_EQ(observed.gradient.at(j), 0);
      }
      expect_working(place, context);
    }
  }
}

TEST(Mpi, RefusesANullCommunicator) {
  expect_refusal("MPI_COMM_NULL", [] { MpiCommunicator{MPI_COMM_NULL}; });
}

// Data parallelism: each pair of ranks shares a vocabulary, and has rows of its own.
TEST(Mpi, ServesGroupsWhoseLossesAddUpThroughTheDivisor) {
  Random random(1);
  const std::size_t groups = (world_size() + 1) / 2;
  const Problem whole{random.matrix(groups, 10), random.labels(groups, 10)};
  const int group = world_rank() / 2;
  MPI_Comm pair = MPI_COMM_NULL;
  ASSERT_EQ(MPI_Comm_split(MPI_COMM_WORLD, group, 0, &pair), MPI_SUCCESS);
  MpiCommunicator communicator(pair);
  const std::size_t width = 10 / communicator.size();
  const Range range{width * communicator.rank(), width};
  Problem own{
      .logits = Matrix(1, width), .labels = Labels{whole.labels->at(group)}, .divisor = groups};
  for (std::size_t j = 0; j < width; ++j) own.logits(0, j) = whole.logits(group, range.start + j);

  const double loss = run(places().back(), own, {}, sharded(&communicator, range)).loss.at(0);
  expect_close("loss", {reference::evaluate(whole).loss},
               sum_over_ranks({communicator.rank() == 0 ? loss : 0}));
  MPI_Comm_free(&pair);
}

}  // namespace
}  // namespace kloss::test
