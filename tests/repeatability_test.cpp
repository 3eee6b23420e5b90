#include "support/compare.hpp"
#include "support/random_problem.hpp"

namespace kloss::test {
namespace {

TEST(Repeatability, TheSameCallGivesTheSameBits) {
  for (int seed = 0; seed < 8; ++seed) {
    Random random(seed);
    const Problem problem =
        random.problem(seed % 4 < 2 ? 1000 : 24, seed % 4 < 2 ? 50 : 40003, seed % 2 == 1);
    const Layout layout = random.layout();
    for (const Place& place : places()) {
      const Observed first = run(place, problem, layout);
      for (int repeat = 0; repeat < 3; ++repeat) {
        EXPECT_TRUE(run(place, problem, layout) == first) << place.name << ", seed " << seed;
      }
    }
  }
}

TEST(Repeatability, AnAlignedRowIgnoresTheBatchAroundIt) {
  constexpr std::size_t width = 40000;
  Random random(1);
  const Problem batch{.logits = random.matrix(9, width),
                      .labels = random.labels(9, width),
                      .teacher = random.matrix(9, width),
                      .weights = {1, 0.1, 0, 0, 0.1, 1},
                      .divergence = reference::Divergence::jsd,
                      .reduction = reference::Reduction::none};
  const auto row_of = [&](const std::vector<double>& values) {
    return std::vector(values.begin() + 5 * width, values.begin() + 6 * width);
  };
  Problem alone = batch;
  alone.logits = {row_of(batch.logits.values)};
  alone.teacher = {row_of(batch.teacher.values)};
  alone.labels = std::vector{batch.labels->at(5)};
  for (const Place& place : places()) {
    for (const Type type : logit_types) {
      const Observed many = run(place, batch, {.type = type});
      const Observed one = run(place, alone, {.type = type, .logits = {.offset = 8, .gap = 16}});
      EXPECT_EQ(many.loss[5], one.loss[0]) << place.name;
      EXPECT_TRUE(row_of(many.gradient) == one.gradient) << place.name;
    }
  }
}

// thread_counts.cmake runs this with several thread counts, and compares what it prints.
TEST(Repeatability, PrintsDigestsOfItsResults) {
  for (int seed = 0; seed < 6; ++seed) {
    Random random(seed);
    const Problem problem = random.problem(700, 300, seed % 2 == 1);
    for (const Place& place : places()) {
      const Observed observed = run(place, problem);
      std::string bytes;
      for (const auto* values : {&observed.loss, &observed.gradient}) {
        bytes.append(reinterpret_cast<const char*>(values->data()),
                     values->size() * sizeof(double));
      }
      EXPECT_GT(bytes.size(), sizeof(double) * 700 * 300);
      std::cout << "digest " << std::hash<std::string>{}(bytes) << '\n';
    }
  }
}

TEST(Repeatability, AContextServesAnyOrderOfShapes) {
  for (const Place& place : places()) {
    Context context = make_context(place);
    for (int seed = 0; seed < 30; ++seed) {
      Random random(seed);
      const bool wide = random.chance(0.3);
      const Problem problem = random.problem(random.below(wide ? 4 : 400),
                                             1 + random.below(wide ? 40000 : 40), seed % 2 == 1);
      const Layout layout = random.layout();
      const StoredProblem stored(place.memory, problem, layout);
      stored.call(context);
      EXPECT_TRUE(stored.observe() == run(place, problem, layout)) << place.name << ", " << seed;
    }
  }
}

}  // namespace
}  // namespace kloss::test
