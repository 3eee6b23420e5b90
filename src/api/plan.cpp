#include "api/plan.hpp"

namespace kloss::detail {
namespace {

/// A block of logits within this many bytes has few enough slices for one launch.
constexpr std::size_t most_useful_budget = std::size_t{1} << 43;

/// A call whose minimum workspace m exceeds half of `default_budget` gets m + min(m, that budget).
std::size_t default_budget_for(std::size_t least) {
  return std::max(default_budget, least + std::min(least, default_budget));
}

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

Planner::Planner(const Call& call, const Resources& resources, const Ranks* ranks)
    : call_(call), resources_(resources), shape_(call.block) {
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
    checker.refuse("`the workspace budget` is ", *budget, " bytes",
                   resources_.communicator != nullptr ? " on one of the ranks" : "",
                   "; this call needs at least ", least);
  };
  if (!call_.linear) {
    if (shape_.rows * resources_.kernels.slices(shape_) > most_rows) {
      checker.refuse("`logits` has ", shape_.rows, " rows of ", shape_.width,
                     " columns, too many for one launch; split the batch");
    }
    Plan only = with({});
    expect_budget(only.bytes);
    return only;
  }
  const auto& student = call_.linear.student;
  const bool aligned = student && student->is_aligned();
  const bool suits = call_.linear.suits_epilogue && (aligned || resources_.communicator != nullptr);
  auto [blocking, least] = fit(suits, budget);
  if (!blocking && suits && !student->kept) {
    const std::size_t with_epilogue = least;
    std::tie(blocking, least) = fit(false, budget);
    least = std::min(least, with_epilogue);
  }
  if (!blocking) expect_budget(least);
  if (!blocking->epilogue || aligned) return with(*blocking);

  // This rank's layer is not aligned for the epilogue GEMM, which the other ranks cannot know. It
  // keeps their groups of rows, so that all ranks still run the same collectives.
  blocking->epilogue = false;
  least = with({blocking->rows, std::min<std::int64_t>(block_granule, shape_.columns),
                blocking->wide_weight_gradient})
              .bytes;
  blocking = block_planner(false).widened(*blocking, budget.value_or(default_budget_for(least)));
  if (blocking->columns == 0) expect_budget(least);
  return with(*blocking);
}

BlockPlanner Planner::block_planner(bool epilogue) const {
  return {call_.linear, shape_,
          call_.work,   resources_,
          epilogue,     [this](const Blocking& blocking) { return with(blocking).bytes; }};
}

std::pair<std::optional<Blocking>, std::size_t> Planner::fit(
    bool epilogue, std::optional<std::size_t> budget) const {
  const BlockPlanner blocks = block_planner(epilogue);
  Blocking blocking = blocks.whole();
  if (with(blocking).bytes <= std::min(budget.value_or(default_budget), most_useful_budget))
    return {blocking, 0};
  const std::size_t least = blocks.least_bytes();
  if (budget && *budget < least) return {std::nullopt, least};
  blocking = blocks.choose(
      std::min(budget.value_or(default_budget_for(least)), least + most_useful_budget));
  return {blocking, least};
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
                       arena.take<TeamSums>(RowMemory::teams(count).count)};
  const ChosenSteps chosen(
      resources_.backend, resources_.communicator, call_.chosen, call_.work, count,
      call_.linear ? blocking.rows : count,
      call_.saved != nullptr ? reinterpret_cast<float*>(call_.saved + count) : nullptr, arena);
  if (!call_.linear)
    return {rows, chosen,
            Sweeper(resources_.kernels,
                    Merger(resources_.backend, resources_.communicator, shape_, false, arena),
                    chosen, shape_, arena)};
  if (blocking.epilogue)
    return {rows, chosen,
            EpilogueSweep(resources_, call_.linear, chosen, shape_, call_.work, blocking, arena)};
  return {rows, chosen,
          BlockedSweep(resources_, call_.linear, chosen, shape_, call_.work, blocking, arena)};
}

}  // namespace kloss::detail
