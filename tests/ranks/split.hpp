// Running one problem with its columns split over the ranks.
#pragma once

#include "ranks/world.hpp"
#include "support/compare.hpp"
#include "support/random_problem.hpp"

namespace kloss::test {

/// The columns that this rank holds.
struct Range {
  std::size_t start;
  std::size_t width;
};

/// The first ranks get `widths`, in order, and the others nothing. The last rank also gets the
/// widths for which there is no rank.
Range in_order(const std::vector<std::size_t>& widths);
Range even_split(std::size_t width);
/// Uneven, often empty, and in any order of ranks.
Range random_split(Random& random, std::size_t width);

Problem part_of(Problem problem, const Range& range);
reference::Result part_of(reference::Result result, const Range& range);

ContextOptions sharded(Communicator* communicator, const Range& range, ContextOptions options = {});

/// Compares this rank's results, in each place and layout, with the reference's for the whole.
void expect_sharded_match(const Problem& problem, const Range& range,
                          const std::vector<Layout>& layouts,
                          const std::vector<ShardedPlace>& where = sharded_places());

}  // namespace kloss::test
