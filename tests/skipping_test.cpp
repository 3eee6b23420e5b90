// Rows that do not count are left out of a linear source's GEMMs, and nothing else changes.
#include <algorithm>
#include <map>

#include "linear/hopper/tile_walk.hpp"
#include "support/budget.hpp"
#include "support/compare.hpp"
#include "support/inside.hpp"
#include "support/random_problem.hpp"
#include "support/refusals.hpp"

namespace kloss::test {
namespace {

/// Runs of rows are ignored, and others have a weight of 0.
void thin_out(Random& random, Problem& problem, double ignored, double idle) {
  const std::size_t rows = rows_of(problem);
  const std::size_t run = random.pick({1, 7, 100});
  problem.mask.resize(rows, true);
  problem.row_weights.resize(rows, 1);
  for (std::size_t first = 0; first < rows; first += run) {
    const bool is_ignored = random.chance(ignored);
    const bool is_idle = random.chance(idle);
    for (std::size_t row = first; row < std::min(rows, first + run); ++row) {
      if (is_ignored) problem.mask[row] = false;
      if (is_ignored && problem.linear) problem.linear->hidden(row, 0) = nan;
      if (is_idle) problem.row_weights[row] = 0;
    }
  }
}

TEST(Skipping, MatchesTheReferenceOverManyTiles) {
  for (int seed = 0; seed < 90 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random random(seed);
    const std::size_t rows = 257 + random.below(700);
    const std::size_t width = 1 + random.below(seed % 8 == 0 ? 400 : 60);
    auto [problem, layout] = seed % 3 == 0 ? random.distances_case(rows, width)
                                           : random.linear_case(seed % 3 == 1, rows, width, {1});
    layout.budget = random.pick({0.3, 0.6, 1.0});
    layout.skip_dropped_rows = random.pick<std::optional<bool>>({std::nullopt, true});
    thin_out(random, problem, random.pick({0.0, 0.6, 0.95, 1.0}), random.pick({0.0, 0.5, 1.0}));
    expect_matches_reference(problem, {layout}, seed % 3 == 2 ? places() : producer_places());
  }
}

// The hidden gradient's few tiles are then split along the vocabulary.
TEST(Skipping, MatchesTheReferenceForAWideVocabulary) {
  for (const auto& [width, features] : {std::pair{20011, 8}, {8011, 136}, {8011, 200}}) {
    Random random(1);
    Problem problem{.labels = random.labels(300, width),
                    .linear = random.layer(300, width, features)};
    thin_out(random, problem, 0.5, 0.3);
    expect_matches_reference(problem, {{.type = Type::bfloat16}}, producer_places());
  }
}

// On Hopper, these hidden sizes take several tiles of 192, 256 and 128 columns.
TEST(Skipping, MatchesTheReferenceForEachWidthOfTile) {
  Random random(0);
  for (const int features : {328, 456, 584}) {
    SCOPED_TRACE(testing::Message() << features << " features");
    Problem problem{.labels = random.labels(300, 267), .linear = random.layer(300, 267, features)};
    thin_out(random, problem, 0.1, 0.1);
    expect_matches_reference(
        problem,
        {{.type = Type::bfloat16},
         {.type = Type::bfloat16, .write = Write::accumulate, .budget = 0.6},
         {.type = Type::bfloat16, .write = Write::accumulate, .wide_gradients = true}},
        producer_places());
  }
}

TEST(Skipping, LeavesRowsOutOfTheGemms) {
  Random random(0);
  Problem problem{.labels = random.labels(1000, 16), .linear = random.layer(1000, 16, 8)};
  for (std::size_t row = 0; row < 1000; ++row) {
    problem.mask.push_back(row % 4 == 0);
    problem.row_weights.push_back(row % 20 == 0 ? 1 : 0);
  }
  const auto tokens = [&](std::optional<bool> skip) {
    const StoredProblem stored(Memory::host, problem, {.skip_dropped_rows = skip});
    Context context = make_context(places()[0]);
    return tokens_of_gemms(context, [&] { stored.call(context); });
  };
  using Counts = std::vector<std::int64_t>;
  EXPECT_EQ(tokens(std::nullopt), (Counts{250, 50, 50}));
  EXPECT_EQ(tokens(true), (Counts{250, 50, 50}));
  EXPECT_EQ(tokens(false), (Counts{1000, 1000, 1000}));
}

TEST(Skipping, HidesNeitherNaNNorABadLabelBehindAWeightOfZero) {
  Random random(0);
  Problem problem{.labels = random.labels(300, 16), .linear = random.layer(300, 16, 8)};
  problem.row_weights.assign(300, 0);
  problem.linear->hidden(299, 0) = nan;
  const Layout layout{.type = Type::bfloat16};
  for (const Place& place : producer_places()) {
    EXPECT_TRUE(std::isnan(run(place, problem, layout).weight_gradient.at(1)));
    Problem bad = problem;
    bad.labels->at(298) = 16;
    expect_refusal("targets.labels holds 16 in row 298", [&] { run(place, bad, layout); });
  }
}

TEST(Kept, MayHoldOnlySomeRows) {
  for (int seed = 0; seed < 120 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random random(seed);
    const bool produced = seed % 2 == 0;
    const std::size_t rows = 1 + random.below(seed % 10 < 2 ? 600 : 60);
    auto [problem, layout] = random.linear_case(produced, rows, 1 + random.below(70), {0.2, 1});
    layout.path = Path::forward_then_backward;
    layout.kept = produced ? Type::bfloat16 : Type::float32;
    layout.kept_rows = 1 + random.below(rows);
    expect_matches_reference(problem, {layout}, produced ? producer_places() : places());
  }
}

TEST(Kept, RowsAreNotComputedAgain) {
  Random random(0);
  const Problem problem{.labels = random.labels(100, 16), .linear = random.layer(100, 16, 8)};
  const StoredProblem stored(
      Memory::host, problem,
      {.path = Path::forward_then_backward, .kept = Type::float32, .kept_rows = 64});
  Context context = make_context(places()[0]);
  EXPECT_EQ(tokens_of_gemms(context, [&] { stored.call(context); }),
            (std::vector<std::int64_t>{64, 36, 64, 64, 36, 36, 36}));
}

TEST(TileWalk, CoversEachTileOnceAndUsesEachSpareOnce) {
  Random random(0);
  int split_walks = 0;
  for (int draw = 0; draw < 2000; ++draw) {
    const detail::TileWalk::Extents tiles{random.below(20), 1 + random.below(20),
                                          1 + random.below(random.pick({40, 2000}))};
    const int clusters = random.pick({1, 4, 57, 66});
    const int spares = random.pick({0, 5, clusters});
    const detail::TileWalk walk(tiles, clusters, 1 + random.below(16), spares);
    std::map<std::pair<int, int>, std::map<int, detail::Piece>> pieces;
    std::map<int, int> uses;
    for (int cluster = 0; cluster < clusters; ++cluster) {
      for (int turn = 0; walk.at(cluster, turn).down >= 0; ++turn) {
        const detail::Piece piece = walk.at(cluster, turn);
        ASSERT_TRUE((pieces[{piece.down, piece.across}].emplace(piece.first, piece).second));
        ASSERT_TRUE(piece.down < tiles.down && piece.across < tiles.across && piece.length > 0);
        ASSERT_EQ(piece.partial < 0, piece.first == 0);
        ASSERT_TRUE(piece.partial < 0 || (piece.partial < spares && ++uses[piece.partial] == 1));
      }
    }
    ASSERT_EQ(std::ssize(pieces), tiles.down * tiles.across);
    ASSERT_EQ(std::ssize(uses), walk.split_tiles() * walk.ends());
    for (const auto& [place, along] : pieces) {
      int end = 0;
      for (const auto& [first, piece] : along)
        ASSERT_EQ(std::exchange(end, first + piece.length), first);
      ASSERT_EQ(end, tiles.along);
    }
    split_walks += walk.split_tiles() > 0 ? 1 : 0;
  }
  EXPECT_GT(split_walks, 200);
}

}  // namespace
}  // namespace kloss::test
