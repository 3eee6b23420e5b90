#include "ranks/split.hpp"

#include <algorithm>
#include <numeric>

namespace kloss::test {
namespace {

template <class T>
reference::Table<T> columns_of(const reference::Table<T>& table, const Range& range) {
  const std::size_t start = std::min(range.start, table.columns);
  reference::Table<T> part(table.rows, std::min(range.width, table.columns - start));
  for (std::size_t row = 0; row < part.rows; ++row) {
    for (std::size_t j = 0; j < part.columns; ++j) part(row, j) = table(row, start + j);
  }
  return part;
}

template <class T>
std::vector<T> elements_of(const std::vector<T>& values, const Range& range, std::size_t each = 1) {
  const auto at = [&](std::size_t index) {
    return values.begin() + static_cast<std::ptrdiff_t>(std::min(index * each, values.size()));
  };
  return {at(range.start), at(range.start + range.width)};
}

template <class T>
void keep_rows(reference::Table<T>& table, const Range& range) {
  table.values = elements_of(table.values, range, table.columns);
  table.rows = table.columns == 0 ? 0 : table.values.size() / table.columns;
}

}  // namespace

reference::Result part_of(reference::Result result, const Range& range) {
  result.gradient = columns_of(result.gradient, range);
  keep_rows(result.weight_gradient, range);
  result.bias_gradient = elements_of(result.bias_gradient, range);
  return result;
}

Range in_order(const std::vector<std::size_t>& widths) {
  const auto before = [&](int rank) {
    const auto count = static_cast<int>(widths.size());
    return std::reduce(widths.begin(),
                       widths.begin() + (rank < world_size() ? std::min(rank, count) : count));
  };
  return {before(world_rank()), before(world_rank() + 1) - before(world_rank())};
}

Range even_split(std::size_t width) {
  const std::size_t start = width * world_rank() / world_size();
  return {start, width * (world_rank() + 1) / world_size() - start};
}

Range random_split(Random& random, std::size_t width) {
  std::vector<std::size_t> cuts{0, width};
  for (int rank = 1; rank < world_size(); ++rank) {
    cuts.push_back(random.chance(0.2) ? cuts.back() : random.below(width + 1));
  }
  std::sort(cuts.begin(), cuts.end());
  const int place = (world_rank() + random.below(world_size())) % world_size();
  return {cuts[place], cuts[place + 1] - cuts[place]};
}

Problem part_of(Problem problem, const Range& range) {
  problem.logits = columns_of(problem.logits, range);
  problem.teacher = columns_of(problem.teacher, range);
  for (auto* layer : {&problem.linear, &problem.teacher_linear}) {
    if (!*layer) continue;
    keep_rows((*layer)->weight, range);
    if ((*layer)->bias.empty()) continue;
    (*layer)->bias = elements_of((*layer)->bias, range);
    // One more, so that an empty shard still has a bias.
    (*layer)->bias.push_back(0);
  }
  return problem;
}

ContextOptions sharded(Communicator* communicator, const Range& range, ContextOptions options) {
  options.shard = Shard{communicator, static_cast<std::int64_t>(range.start),
                        static_cast<std::int64_t>(range.width)};
  return options;
}

void expect_sharded_match(const Problem& problem, const Range& range,
                          const std::vector<Layout>& layouts,
                          const std::vector<ShardedPlace>& where) {
  for (const Layout& layout : layouts) {
    const Problem whole = rounded(problem, layout);
    const Problem part = part_of(whole, range);
    const reference::Result expected = part_of(reference::evaluate(whole), range);
    for (const ShardedPlace& place : where) {
      SCOPED_TRACE(testing::Message() << place.name << "; rank " << world_rank() << " holds "
                                      << range.width << " from " << range.start << "; " << layout);
      const Observed observed = run(place, part, layout, sharded(place.communicator, range));
      expect_results(part, expected, observed, layout);
      EXPECT_TRUE(same_on_all_ranks(observed.loss));
    }
  }
}

}  // namespace kloss::test
