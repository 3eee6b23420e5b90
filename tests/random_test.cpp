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
TEST_P(RandomCases, MillionsOfColumns) { expect_random_case(7, 1, 2'200'003, GetParam()); }

INSTANTIATE_TEST_SUITE_P(All, RandomCases, testing::Bool(),
                         [](const auto& each) { return each.param ? "Teacher" : "Labels"; });

}  // namespace
}  // namespace kloss::test
