// The producers over a sharded vocabulary, and the order of the hidden gradient's sum.
#include <functional>

#include "ranks/split.hpp"
#include "support/budget.hpp"

namespace kloss::test {
namespace {

std::vector<ShardedPlace> sharded_producer_places() {
  std::vector<ShardedPlace> all;
  for (const ShardedPlace& place : sharded_places()) {
    for (const Place& with : producer_places()) {
      if (place.schedule == Schedule::automatic && place.memory == with.memory)
        all.push_back({with, place.communicator});
    }
  }
  return all;
}

// Random splits have ranks without the label, without columns, and with nothing but padding.
TEST(ExponentialShards, MatchTheReferenceForRandomSplitsAndBudgets) {
  for (int seed = 0; seed < 90 && !any_rank_failed(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random random(seed);
    const bool wide = seed % 10 == 9;
    const auto [problem, layout] =
        wide ? random.linear_case(true, seed % 7, 1 + random.below(20000), {0.7})
             : random.linear_case(true, seed % 30, 1 + random.below(500), {0.3, 0.6, 1, 1});
    expect_sharded_match(problem, random_split(random, width_of(problem)), {layout},
                         sharded_producer_places());
  }
}

TEST(ExponentialShards, MatchTheReferenceWithChosenColumns) {
  for (int seed = 0; seed < 90 && !any_rank_failed(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random random(seed);
    auto [problem, layout] =
        random.linear_case(true, seed % 30, 1 + random.below(500), {0.3, 0.6, 1, 1});
    random.add_chosen(problem, layout);
    expect_sharded_match(problem, random_split(random, width_of(problem)), {layout},
                         sharded_producer_places());
  }
}

TEST(ExponentialShards, TakeOneCollectiveForEachBlockEvenIfOneRankMustSweep) {
  Random random(1);
  Problem whole{.labels = random.labels(384, 4000), .linear = random.layer(384, 4000, 8)};
  whole.weights[reference::entropy] = 0.5;
  const Range range = even_split(4000);
  for (const ShardedPlace& place : sharded_producer_places()) {
    for (const double budget : {0.7, 1.0}) {
      const Layout aligned{.type = Type::bfloat16, .budget = budget};
      Layout own = aligned;
      own.logits.offset = world_rank() == 0 ? 1 : 0;
      whole = rounded(whole, aligned);
      const Problem part = part_of(whole, range);
      CountingCommunicator counter(*place.communicator);
      ContextOptions options = sharded(&counter, range);
      options.workspace_budget =
          budget_for(budget, place, StoredProblem(place.memory, part, aligned), options);
      Context context = make_context(place, options);
      counter.gathered_bytes.clear();
      const StoredProblem stored(place.memory, part, own);
      stored.call(context);
      context.check();
      EXPECT_EQ(counter.gathered_bytes.size(), budget < 1 ? 2U : 1U);
      EXPECT_EQ(counter.reductions, 1);
      expect_results(part, part_of(reference::evaluate(whole), range), stored.observe(), own);
    }
  }
}

TEST(ExponentialShards, TakeAnyBudgetOnAnUnalignedRankThatTheOthersTake) {
  Random random(1);
  const Problem whole{.labels = random.labels(40, 60), .linear = random.layer(40, 60, 72)};
  const Range range = even_split(60);
  const Layout aligned{.type = Type::bfloat16, .budget = 0};
  Layout own = aligned;
  own.logits.offset = world_rank() == 0 ? 1 : 0;
  const Problem part = part_of(rounded(whole, aligned), range);
  const reference::Result expected = part_of(reference::evaluate(rounded(whole, aligned)), range);
  for (const ShardedPlace& place : sharded_producer_places()) {
    for (const double share : {0.0, 0.3, 0.6, 1.0}) {
      ContextOptions options = sharded(place.communicator, range);
      options.workspace_budget =
          budget_for(share, place, StoredProblem(place.memory, part, aligned), options);
      Context context = make_context(place, options);
      const StoredProblem stored(place.memory, part, own);
      stored.call(context);
      context.check();
      expect_results(part, expected, stored.observe(), own);
    }
  }
}

/// Looks at the weight's gradient when the all-reduce is queued.
class Onlooker final : public Communicator {
 public:
  explicit Onlooker(Communicator& inner) : inner_(inner) {}

  int rank() const override { return inner_.rank(); }
  int size() const override { return inner_.size(); }
  void all_gather(const Queue& queue, void* parts, std::size_t bytes) override {
    main_stream = queue.stream();
    inner_.all_gather(queue, parts, bytes);
  }
  void all_reduce(const Queue& queue, float* values, std::size_t count) override {
    side_stream = queue.stream();
    inner_.all_reduce(queue, values, count);
    weight_gradient = look();
  }

  std::function<std::vector<double>()> look;
  std::vector<double> weight_gradient;
  void* main_stream = nullptr;
  void* side_stream = nullptr;

 private:
  Communicator& inner_;
};

TEST(LinearShards, QueueTheAllReduceBesideTheWeightsGemm) {
  Random random(1);
  const Problem whole{.labels = random.labels(9, 400), .linear = random.layer(9, 400, 8)};
  const Range range = even_split(400);
  std::vector<ShardedPlace> all = sharded_producer_places();
  all.insert(all.end(), sharded_places().begin(), sharded_places().end());
  for (const ShardedPlace& place : all) {
    Onlooker onlooker(*place.communicator);
    Context context = make_context(place, sharded(&onlooker, range));
    const StoredProblem stored(place.memory, part_of(whole, range),
                               {.type = Type::bfloat16, .write = Write::accumulate});
    onlooker.look = [&] { return stored.observe().weight_gradient; };
    const std::vector<double> before = onlooker.look();
    stored.call(context);
    context.check();
    EXPECT_EQ(onlooker.weight_gradient, before) << place.name;
    EXPECT_NE(onlooker.look(), before) << place.name;
    if (place.memory == Memory::device) {
      EXPECT_NE(onlooker.side_stream, onlooker.main_stream);
    }
  }
}

}  // namespace
}  // namespace kloss::test
