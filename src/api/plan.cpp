#include "api/plan.hpp"

#include <algorithm>

namespace kloss::detail {
namespace {

/// A block of logits within this many bytes has few enough slices for one launch.
constexpr std::size_t most_useful_budget = std::size_t{1} << 43;

}  // namespace

std::vector<double> plan_key(const Request& request, const Budget& budget) {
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
  add(number_of(budget.bytes).value_or(-1), budget.held, request.saves_all_terms);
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

Plan Planner::plan(const Checker& checker, const Budget& given) const {
  const std::optional<std::size_t>& budget = given.bytes;
  const auto expect_budget = [&](std::size_t least) {
    if (!budget || *budget >= least) return;
    checker.refuse("`the workspace budget` is ", *budget, " bytes",
                   resources_.communicator != nullptr ? " on one of the ranks" : "",
                   "; this call needs at least ", least);
  };
  const auto without_blocks = [&] {
    Plan only = with({});
    expect_budget(only.bytes);
    return only;
  };
  if (!call_.linear) {
    if (shape_.rows * resources_.kernels.finest_slices(shape_) > most_rows) {
      checker.refuse("`logits` has ", shape_.rows, " rows of ", shape_.width,
                     " columns, too many for one launch; split the batch");
    }
    return without_blocks();
  }
  if (call_.linear.restricts) {
    if (!SparseHead::can_number(shape_, call_.linear, call_.chosen))
      checker.refuse("`logits` has ", shape_.rows,
                     " rows with ids, too many for one launch; split the batch");
    if (!SparseHead::has_long_rows(resources_, call_.linear, call_.chosen)) return without_blocks();
  }
  auto [blocking, least] = fit(given);
  if (!blocking) expect_budget(least);
  if (blocking->form == Form::logits || call_.linear.student->is_aligned()) return with(*blocking);

  // This rank's layer is not aligned for the producer, which the other ranks cannot know. It keeps
  // their groups of rows, so that all ranks still run the same collectives.
  const std::size_t by_default =
      with_room_above(with(*blocking).bytes, block_planner(blocking->form).default_budget());
  const BlockPlanner logits = block_planner(Form::logits);
  return with(logits.widened(logits.narrowest(blocking->rows), budget.value_or(by_default)));
}

BlockPlanner Planner::block_planner(Form form) const {
  return {call_.linear, shape_, call_.work,
          resources_,   form,   [this](const Blocking& blocking) { return with(blocking).bytes; }};
}

std::vector<BlockPlanner> Planner::block_planners() const {
  const LinearCall& linear = call_.linear;
  const bool is_compact =
      linear.compact_form && (linear.student->is_aligned() || resources_.communicator != nullptr);
  std::vector<BlockPlanner> planners;
  if (is_compact) planners.push_back(block_planner(*linear.compact_form));
  if (!is_compact || !(linear.student->kept || resources_.forces_fast_paths))
    planners.push_back(block_planner(Form::logits));
  return planners;
}

std::pair<std::optional<Blocking>, std::size_t> Planner::fit(const Budget& given) const {
  const std::optional<std::size_t>& budget = given.bytes;
  const std::vector<BlockPlanner> planners = block_planners();
  const auto least_cost = [](const BlockPlanner& each) { return each.cost(each.whole()); };
  const BlockPlanner& cheapest = *std::ranges::min_element(planners, {}, least_cost);
  // The first form is the most compact.
  const std::size_t allowed = budget ? *budget : planners.front().default_budget();
  if (with(cheapest.whole()).bytes + given.held <= std::min(allowed, most_useful_budget))
    return {cheapest.whole(), 0};

  std::vector<std::size_t> minima(planners.size());
  std::ranges::transform(planners, minima.begin(), &BlockPlanner::least_bytes);
  const std::size_t least = std::ranges::min(minima);
  std::size_t bytes =
      std::min(budget.value_or(with_room_above(least, allowed)), least + most_useful_budget);
  if (bytes > least) bytes -= std::min(given.held, bytes - least);
  std::optional<Blocking> best;
  double lowest = 0;
  for (std::size_t index = 0; index < planners.size(); ++index) {
    const BlockPlanner& each = planners[index];
    if (minima[index] > bytes || (best && least_cost(each) >= lowest)) continue;
    const Blocking blocking = each.choose(bytes);
    if (best && each.cost(blocking) >= lowest) continue;
    best = blocking;
    lowest = each.cost(blocking);
  }
  return {best, least};
}

Plan Planner::with(const Blocking& blocking) const {
  const auto bytes_of = [&](const Blocking& each) {
    Arena counter;
    lay_out(each, counter);
    return counter.used();
  };
  std::size_t bytes = bytes_of(blocking);
  // Any rank may have to take logits in these groups of rows, and must then not refuse alone.
  if (blocking.form != Form::logits && resources_.communicator != nullptr &&
      !call_.linear.student->kept)
    bytes = std::max(bytes, bytes_of(block_planner(Form::logits).narrowest(blocking.rows)));
  return {{}, blocking, bytes};
}

Planner::Parts Planner::lay_out(const Blocking& blocking, Arena& arena) const {
  const std::int64_t count = shape_.rows;
  const RowMemory rows{count, arena.take<RowTask>(count),
                       call_.saved != nullptr ? call_.saved : arena.take<PackedStatistics>(count),
                       arena.take<TeamSums>(RowMemory::teams(count).count)};
  const ChosenSteps chosen(
      resources_.backend, resources_.communicator, call_.chosen, call_.work, count,
      call_.linear && !call_.linear.restricts ? blocking.rows : count,
      call_.saved != nullptr ? reinterpret_cast<float*>(call_.saved + count) : nullptr, arena);
  if (!call_.linear)
    return {rows, chosen,
            Sweeper(resources_.kernels,
                    Merger(resources_.backend, resources_.communicator, shape_, false, arena),
                    chosen, shape_, arena)};
  const HeadSetup setup{resources_, call_.linear, chosen, shape_, call_.work, blocking};
  if (call_.linear.restricts) return {rows, chosen, SparseHead(setup, arena)};
  return {rows, chosen, HeadLoop(setup, arena)};
}

}  // namespace kloss::detail
