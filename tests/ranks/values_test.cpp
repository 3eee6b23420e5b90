// Sharded calls give the unsharded values, with few collectives.
#include <numeric>

#include "ranks/split.hpp"
#include "support/hard_rows.hpp"
#include "support/known_answers.hpp"

namespace kloss::test {
namespace {

using Labels = std::vector<std::int64_t>;

void expect_loss(const Problem& problem, const Range& range, double loss, Type type) {
  for (const ShardedPlace& place : sharded_places()) {
    const Observed observed =
        run(place, part_of(problem, range), {.type = type}, sharded(place.communicator, range));
    expect_close("loss", {printed(loss)},
                 {std::reduce(observed.loss.begin(), observed.loss.end())});
  }
  expect_sharded_match(problem, range, main_layouts(type));
}

TEST(Shards, GiveEachKnownAnswerForAnyCut) {
  for (const KnownAnswer& answer : known_answers()) {
    SCOPED_TRACE(answer.name);
    const std::size_t width = answer.problem.logits.columns;
    for (const std::size_t first : {width / 2, width - 1, width}) {
      expect_loss(answer.problem, in_order({first, width - first}), answer.loss, answer.type);
    }
  }
}

TEST(Shards, LeaveOutPaddingByItsNumberInTheWholeVocabulary) {
  const Problem problem{.logits = Matrix(1, 6), .labels = Labels{4}, .vocab_size = 5};
  expect_loss(problem, in_order({3, 3}), 1.609438, Type::float32);
  expect_loss(problem, in_order({5, 1}), 1.609438, Type::float32);
}

TEST(Shards, TakeHardRows) {
  for (const std::size_t width : {2, 9, 1025, 40001}) {
    Random random(width);
    Problem problem = hard_rows(width);
    expect_sharded_match(problem, even_split(width), main_layouts());
    problem.label_smoothing = 0.1;
    problem.transform.softcap = 30;
    expect_sharded_match(problem, random_split(random, width), main_layouts());
  }
}

TEST(Shards, MatchTheReferenceForRandomSplits) {
  for (int seed = 0; seed < 200 && !any_rank_failed(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random random(seed);
    const bool wide = seed % 10 >= 8;
    const std::size_t rows = wide ? 3 : random.pick({1, 2, 5, 130});
    const Problem problem =
        random.problem(rows, 1 + random.below(wide ? 70000 : 200), seed % 2 == 1);
    const Range range = random_split(random, problem.logits.columns);
    expect_sharded_match(problem, range, {random.layout()});
  }
}

TEST(Shards, TakeOneCollectiveOfAFewFloatsPerRowAndTwoRoundsTwo) {
  constexpr std::size_t rows = 64;
  Random random(1);
  Problem problem{.logits = random.matrix(rows, 100),
                  .labels = random.labels(rows, 100),
                  .teacher = random.matrix(rows, 100),
                  .weights = {1, 1, 1, 1, 1, 1},
                  .label_smoothing = 0.1};
  const Range range = even_split(100);
  for (const reference::Divergence divergence : divergences) {
    problem.divergence = divergence;
    for (const ShardedPlace& place : sharded_places()) {
      for (const Path path : {Path::fused, Path::forward_then_backward, Path::forward_only}) {
        CountingCommunicator counter(*place.communicator);
        Context context = make_context(place, sharded(&counter, range));
        counter.gathered_bytes.clear();
        const StoredProblem stored(place.memory, part_of(problem, range), {.path = path});
        stored.call(context);
        context.check();
        EXPECT_EQ(counter.gathered_bytes.size(),
                  divergence >= reference::Divergence::jsd ? 2U : 1U);
        EXPECT_LE(counter.gathered_bytes.at(0), 48 + rows * 11 * sizeof(float));
        EXPECT_EQ(counter.reductions, 0);
      }
    }
  }
}

TEST(Shards, ExchangeThreeFloatsPerRowForCrossEntropyEvenWithoutRows) {
  const Range range = even_split(10);
  for (const ShardedPlace& place : sharded_places()) {
    CountingCommunicator counter(*place.communicator);
    Context context = make_context(place, sharded(&counter, range));
    counter.gathered_bytes.clear();
    for (const std::size_t rows : {0, 100}) {
      const Problem problem{Matrix(rows, range.width), Labels(rows)};
      const StoredProblem stored(place.memory, problem, {.all_outputs = false});
      stored.call(context);
      context.check();
    }
    EXPECT_EQ(counter.gathered_bytes, (std::vector<std::size_t>{48, 48 + 100 * 12}));
  }
}

}  // namespace
}  // namespace kloss::test
