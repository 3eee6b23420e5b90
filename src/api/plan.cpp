#include "api/plan.hpp"

#include "linear/blocking.hpp"

namespace kloss::detail {
namespace {

/// Holds 2048 rows of float32 logits at a vocabulary of 128K, where row blocks reach full speed.
constexpr std::size_t default_budget = std::size_t{1100} << 20;

/// A block of logits within this has few enough slices for one launch.
constexpr std::size_t most_useful_budget = std::size_t{1} << 43;

}  // namespace

std::vector<double> plan_key(const Request& request, std::optional<std::size_t> budget) {
  std::vector<double> key;
  key.reserve(128);
  const auto add = [&](auto... values) { (key.push_back(static_cast<double>(values)), ...); };
  auto visit = Overloaded{[&](const OptionField&, const auto& value, const auto&) {
                            add(number_of(value).value_or(-1));
                          },
                          [&](const ArrayField&, const Input& array, const auto&) {
                            add(array.rank);
                            if (!array) return;
                            add(static_cast<int>(array.type), array.extent[0], array.extent[1],
                                array.stride[0], reinterpret_cast<std::uintptr_t>(array.data) % 16);
                          }};
  add(number_of(budget).value_or(-1));
  FieldTable(request, visit).walk();
  return key;
}

Planner::Planner(const Call& call, const Tools& tools, const Ranks* ranks)
    : call_(call), tools_(tools), shape_(call.block) {
  if (ranks == nullptr) return;
  if (!call.linear) shape_.student.pitch = 1;
  for (const RankShare& share : ranks->shares) {
    shape_.width = std::max(shape_.width, static_cast<int>(share.width));
    shape_.columns = std::max(shape_.columns, share.columns(call.prepare.vocab_size));
  }
}

Plan Planner::plan(const Checker& checker, std::optional<std::size_t> budget) const {
  const auto expect_budget = [&](std::size_t least) {
    if (!budget || *budget >= least) return;
    checker.refuse("the workspace budget is ", *budget, " bytes",
                   tools_.communicator != nullptr ? " on one of the ranks" : "",
                   "; this call needs at least ", least);
  };
  if (!call_.linear) {
    if (shape_.rows * tools_.backend.schedule().slices(shape_) > most_rows) {
      checker.refuse("logits has ", shape_.rows, " rows of ", shape_.width,
                     " columns, too many for one launch; split the batch");
    }
    Plan only = with({});
    expect_budget(only.bytes);
    return only;
  }
  const BlockPlanner blocks(call_.linear, shape_, call_.work, tools_,
                            [&](const Blocking& blocking) { return with(blocking).bytes; });
  Plan whole = with(blocks.whole());
  if (whole.bytes <= std::min(budget.value_or(default_budget), most_useful_budget)) return whole;
  const std::size_t least = blocks.least_bytes();
  expect_budget(least);
  return with(blocks.choose(
      std::min(budget.value_or(std::max(default_budget, 2 * least)), least + most_useful_budget)));
}

Plan Planner::with(const Blocking& blocking) const {
  Arena counter;
  lay_out(blocking, counter);
  return {{}, blocking, counter.used()};
}

Planner::Parts Planner::lay_out(const Blocking& blocking, Arena& arena) const {
  const std::int64_t count = shape_.rows;
  const RowMemory rows{count, arena.take<RowTask>(count),
                       call_.saved != nullptr ? call_.saved : arena.take<PackedStatistics>(count),
                       arena.take<TeamSums>(RowMemory::teams(count))};
  if (!call_.linear)
    return {rows, Sweeper(tools_.backend, tools_.communicator, shape_, false, arena)};
  return {rows, BlockedSweep(tools_, call_.linear, shape_, call_.work, blocking, arena)};
}

}  // namespace kloss::detail
