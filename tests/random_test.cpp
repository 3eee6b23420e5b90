// Seeded cases over all terms, options, types and layouts.
#include "support/compare.hpp"
#include "support/random_problem.hpp"

namespace kloss::test {
namespace {

void expect_random_case(std::uint64_t seed, std::size_t rows, std::size_t vocab_size,
                        bool teacher) {
  SCOPED_TRACE(testing::Message() << "seed " << seed);
  Random random(seed);
  const Problem problem = random.problem(rows, vocab_size, teacher);
  expect_matches_reference(problem, {random.layout()});
}

/// The parameter says whether there is a teacher.
class RandomCases : public testing::TestWithParam<bool> {};

TEST_P(RandomCases, EveryTailLength) {
  for (std::size_t width = 1; width <= 130; ++width) {
    for (std::size_t draw = 0; draw < 6 && !HasFailure(); ++draw) {
      expect_random_case(10 * width + draw, 1 + draw, width, GetParam());
    }
  }
}

TEST_P(RandomCases, AroundEachBoundary) {
  for (const std::size_t width : boundary_widths()) {
    for (std::size_t draw = 0; draw < 6 && !HasFailure(); ++draw) {
      expect_random_case(10'000 + 10 * width + draw, 3, width, GetParam());
    }
  }
}

TEST_P(RandomCases, ManyRows) {
  for (const std::size_t rows : {127, 128, 129, 1000, 16385}) {
    for (std::size_t draw = 0; draw < 4 && !HasFailure(); ++draw) {
      expect_random_case(1'000'000 + 10 * rows + draw, rows, 3 + 5 * draw, GetParam());
    }
  }
}

TEST_P(RandomCases, RealVocabularies) {
  for (const std::size_t width : {32000, 128256, 262144}) {
    for (std::size_t draw = 0; draw < 3 && !HasFailure(); ++draw) {
      expect_random_case(2'000'000 + width + draw, 2, width, GetParam());
    }
  }
}

// More slices than can wait for one another on a device.
TEST_P(RandomCases, MillionsOfColumns) { expect_random_case(7, 1, 3'000'003, GetParam()); }

INSTANTIATE_TEST_SUITE_P(All, RandomCases, testing::Bool(),
                         [](const auto& each) { return each.param ? "Teacher" : "Labels"; });

// More slices than a warp has threads, but few enough to wait for one another.
TEST(ManySlices, MergeForEachDivergence) {
  const std::size_t width = 70 * slice_width(2 * sizeof(float)) - 3;
  Random random(3);
  Problem problem{random.matrix(2, width), random.labels(2, width), random.matrix(2, width)};
  for (const reference::Divergence kind : divergences) {
    problem.divergence = kind;
    expect_matches_reference(problem, {{.all_outputs = false}});
  }
}

// The host keeps these rows' exponentials in the gradient, each span's relative to the maximum so
// far, up to a width of 2^20 or 2^21.
TEST(PlainRows, MayRiseFromSpanToSpan) {
  Random random(4);
  for (const std::size_t width : {33, 5000, (1 << 20) - 1, (1 << 21) + 1}) {
    Problem problem{random.matrix(2, width), random.labels(2, width)};
    for (std::size_t column = 0; column < width; ++column) {
      problem.logits(0, column) += 120 * static_cast<double>(column) / static_cast<double>(width);
      if (column < width / 2) problem.logits(1, column) = -inf;
    }
    problem.labels->back() = static_cast<std::int64_t>(width) - 1;
    for (const std::optional<double> cap : {std::optional<double>(), {30.0}}) {
      problem.transform.softcap = cap;
      expect_matches_reference(problem, {{.write = Write::in_place, .all_outputs = false}});
    }
  }
}

}  // namespace
}  // namespace kloss::test
