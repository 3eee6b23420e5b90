// Chosen columns over a sharded vocabulary.
#include "ranks/split.hpp"
#include "support/refusals.hpp"

namespace kloss::test {
namespace {

TEST(ChosenShards, MatchTheReferenceForRandomSplits) {
  for (int seed = 0; seed < 200 && !any_rank_failed(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random random(seed);
    const bool wide = seed % 20 >= 18;
    const std::size_t rows = wide ? 3 : seed % 21;
    const std::size_t vocab_size = 1 + random.below(wide ? 40000 : 200);
    auto [problem, layout] =
        seed % 2 == 0 ? std::pair(random.problem(rows, vocab_size, false), random.layout())
                      : random.linear_case(false, rows, vocab_size, {0.3, 0.6, 1});
    random.add_chosen(problem, layout);
    expect_sharded_match(problem, random_split(random, width_of(problem)), {layout});
  }
}

TEST(ChosenShards, RestrictTheSoftmaxAcrossRanks) {
  for (int seed = 0; seed < 120 && !any_rank_failed(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random random(seed);
    // A Linear with a wide vocabulary reads only its chosen rows.
    const bool wide = seed % 3 == 0;
    const std::size_t rows = seed % (wide ? 7 : 21);
    const std::size_t vocab_size = wide ? 7000 : 1 + random.below(100);
    auto [problem, layout] =
        seed % 4 == 0 ? std::pair(random.problem(rows, vocab_size, false), random.layout())
                      : random.linear_case(true, rows, vocab_size, {0.3, 1});
    random.add_among(problem, layout);
    expect_sharded_match(problem, random_split(random, width_of(problem)), {layout});
  }
}

TEST(ChosenShards, ReportABadIdOfOneRankOnAll) {
  const Problem whole{.logits = Matrix(2, 12), .ids = {{0, 11}, {3, world_rank() == 0 ? 12 : 4}}};
  const Range range = even_split(12);
  for (const ShardedPlace& place : sharded_places()) {
    Context context = make_context(place, sharded(place.communicator, range));
    const StoredProblem stored(place.memory, part_of(whole, range),
                               {.path = Path::forward_then_backward});
    expect_refusal("targets.ids holds 12 in row 1", [&] {
      stored.call(context);
      context.check();
    });
    EXPECT_EQ(stored.outputs_untouched(), place.memory == Memory::host);
  }
}

TEST(ChosenShards, NameTheIdOnWhichCheckedRanksDisagree) {
  const Problem whole{.logits = Matrix(2, 12), .ids = {{0, 11}, {3, world_rank()}}};
  const Range range = even_split(12);
  for (const ShardedPlace& place : sharded_places()) {
    ContextOptions options = sharded(place.communicator, range);
    options.shard->check_calls = true;
    const auto call = [&] { return run(place, part_of(whole, range), {}, options); };
    if (world_size() == 1) {
      EXPECT_EQ(call().log_probs.size(), 4U);
    } else {
      expect_refusal("on rank 1 targets.ids holds 1 in row 1", call);
    }
  }
}

}  // namespace
}  // namespace kloss::test
