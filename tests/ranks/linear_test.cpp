// Linear sources over a sharded vocabulary.
#include <numeric>

#include "ranks/split.hpp"
#include "support/budget.hpp"
#include "support/linear_answers.hpp"
#include "support/refusals.hpp"

namespace kloss::test {
namespace {

Problem distillation(std::size_t rows, std::size_t vocab_size) {
  Random random(1);
  return {.labels = random.labels(rows, vocab_size),
          .divergence = reference::Divergence::jsd,
          .linear = random.layer(rows, vocab_size, 5),
          .teacher_linear = random.layer(rows, vocab_size, 9)};
}

TEST(LinearShards, GiveEachKnownAnswer) {
  for (const LinearAnswer& answer : linear_answers()) {
    SCOPED_TRACE(answer.name);
    const Range range = in_order({1, width_of(answer.problem) - 1});
    for (const ShardedPlace& place : sharded_places()) {
      const Observed observed = run(place, part_of(answer.problem, range), {.type = answer.type},
                                    sharded(place.communicator, range));
      expect_printed("loss", {answer.loss},
                     {std::reduce(observed.loss.begin(), observed.loss.end())});
      expect_printed("hidden", answer.hidden_gradient, observed.hidden_gradient);
    }
    if (rows_of(answer.problem) < 100) {
      expect_sharded_match(answer.problem, range, linear_layouts(answer.type));
    }
  }
}

TEST(LinearShards, MatchTheReferenceForRandomSplitsAndBudgets) {
  for (int seed = 0; seed < 80 && !any_rank_failed(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random random(seed);
    const bool wide = seed % 10 == 9;
    const auto [problem, layout] =
        wide ? random.linear_case(false, seed % 12, 1 + random.below(40000), {0.5})
             : random.linear_case(false, seed % 40, 1 + random.below(100), {0, 0.3, 0.6, 1});
    expect_sharded_match(problem, random_split(random, width_of(problem)), {layout});
  }
}

TEST(LinearShards, AgreeOnTheBlocksDespiteUnevenWidthsAndBudgets) {
  const Problem whole = distillation(2000, 200);
  const Range range = in_order({10, 180, 10});
  const Problem part = part_of(whole, range);
  const reference::Result expected = part_of(reference::evaluate(whole), range);
  for (const ShardedPlace& place : sharded_places()) {
    CountingCommunicator counter(*place.communicator);
    ContextOptions options = sharded(&counter, range);
    const StoredProblem stored(place.memory, part);
    const std::size_t budget = budget_for(0.3, place, stored, options);
    // The narrowest rank has the only tight budget.
    if (world_rank() == 0) options.workspace_budget = budget;
    Context context = make_context(place, options);
    counter.gathered_bytes.clear();
    stored.call(context);
    context.check();
    expect_results(part, expected, stored.observe(), {});
    EXPECT_LE(context.allocated_bytes(), budget);
    EXPECT_TRUE(same_on_all_ranks(
        std::vector<double>(counter.gathered_bytes.begin(), counter.gathered_bytes.end())));
    EXPECT_GT(counter.gathered_bytes.size(), 2U);
    EXPECT_EQ(counter.reductions, 1);

    options.workspace_budget = world_rank() == 0 ? 100 : 1 << 30;
    Context starved = make_context(place, options);
    EXPECT_TRUE(same_on_all_ranks(
        expect_refusal("is 100 bytes on one of the ranks", [&] { stored.call(starved); })));
  }
}

TEST(LinearShards, LeaveTheHiddenGradientPartialOnRequest) {
  const Problem whole = distillation(20, 50);
  const Range range = even_split(50);
  for (const ShardedPlace& place : sharded_places()) {
    CountingCommunicator counter(*place.communicator);
    const Observed observed =
        run(place, part_of(whole, range), {.budget = 0.3, .partial_hidden = true},
            sharded(&counter, range));
    EXPECT_EQ(counter.reductions, 0);
    expect_close("hidden", reference::evaluate(whole).hidden_gradient.values,
                 sum_over_ranks(observed.hidden_gradient));
  }
}

TEST(LinearShards, ThatSkipOtherRowsAreRefusedOnAllRanks) {
  Random random(0);
  Problem whole{.labels = random.labels(600, 48), .linear = random.layer(600, 48, 8)};
  for (int row = 0; row < 600; ++row) whole.mask.push_back(world_rank() == 0 || row < 3);
  const Range range = even_split(48);
  for (const ShardedPlace& place : sharded_places()) {
    const auto call = [&] {
      return run(place, part_of(whole, range),
                 {.type = Type::bfloat16, .budget = 0.3, .skip_dropped_rows = true},
                 sharded(place.communicator, range));
    };
    if (world_size() == 1) {
      EXPECT_EQ(call().count, std::vector<double>{600});
    } else {
      expect_refusal("labels or masks", call);
    }
  }
}

TEST(LinearShards, ReportABadLabelOfALateBlockOnAllRanks) {
  Problem whole = distillation(40, 50);
  if (world_rank() == 0) whole.labels->back() = 50;
  const Range range = even_split(50);
  for (const ShardedPlace& place : sharded_places()) {
    ContextOptions options = sharded(place.communicator, range);
    const StoredProblem stored(place.memory, part_of(whole, range), {.skip_dropped_rows = true});
    options.workspace_budget = least_budget(place, stored, options);
    Context context = make_context(place, options);
    expect_refusal("targets.labels holds 50 in row 39", [&] {
      stored.call(context);
      context.check();
    });
    if (place.memory == Memory::host) {
      EXPECT_TRUE(stored.outputs_untouched());
    } else {
      EXPECT_TRUE(std::isnan(stored.observe().loss.at(0)));
      EXPECT_EQ(stored.observe().hidden_gradient.back(), 0);
    }
  }
}

}  // namespace
}  // namespace kloss::test
