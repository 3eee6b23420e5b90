// The portable schedule with host teams of several threads, as a device always has them.
#include "support/compare.hpp"
#include "support/hard_rows.hpp"

namespace kloss::test {
namespace {

std::vector<Place> team_places() {
  std::vector<Place> all;
  for (int size = 2; size <= std::min(4, host_threads()); ++size) {
    all.push_back(
        {"host, teams of " + std::to_string(size), Memory::host, Schedule::portable, size});
  }
  EXPECT_FALSE(all.empty()) << "set OMP_NUM_THREADS to 2 or more";
  return all;
}

TEST(HostTeams, MatchTheReference) {
  for (int seed = 0; seed < 120 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random random(seed);
    const std::size_t width = 1 + random.below(seed % 10 < 2 ? 40000 : 300);
    const Problem problem = random.problem(1 + seed % 3, width, seed % 2 == 1);
    expect_matches_reference(problem, {random.layout()}, team_places());
  }
}

TEST(HostTeams, TakeHardRows) {
  for (const std::size_t width : {2, 65, 1025}) {
    expect_matches_reference(hard_rows(width), main_layouts(), team_places());
  }
}

TEST(HostTeams, WriteANarrowerGradientOverALayersLogits) {
  Random random(1);
  const Problem problem{.labels = random.labels(3, 700), .linear = random.layer(3, 700, 8)};
  expect_matches_reference(problem, {{.type = Type::bfloat16}}, team_places());
}

// The threads take different columns, so their number shows in the last bits.
TEST(HostTeams, ShareARowAndRepeatTheirBits) {
  Random random(1);
  const Problem asked{.logits = random.matrix(2000, 64), .weights = {0, 0, 0, 0, 1}};
  const Observed alone = run(places()[1], asked);
  for (const Place& place : team_places()) {
    const Observed together = run(place, asked);
    EXPECT_TRUE(together == run(place, asked)) << place.name;
    EXPECT_FALSE(together == alone) << place.name;
  }
}

}  // namespace
}  // namespace kloss::test
