#include "api/call_layout.hpp"

#include "api/checker.hpp"
#include "linear/blocking.hpp"

namespace kloss::detail {
namespace {

/// Holds 2048 rows of float32 logits at a vocabulary of 128K, where row blocks reach full speed.
constexpr std::size_t default_budget = std::size_t{1100} << 20;

/// A block of logits within this has few enough slices for one launch.
constexpr std::size_t most_useful_budget = std::size_t{1} << 43;

/// The call's block, made as wide and as ill aligned as any rank's can be.
Block largest_of_any_rank(const Call& call, const Ranks* ranks) {
  Block shape = call.block;
  if (ranks == nullptr) return shape;
  if (!call.linear) shape.student.pitch = 1;
  for (const RankShare& share : ranks->shares) {
    shape.width = std::max(shape.width, static_cast<int>(share.width));
    shape.columns = std::max(shape.columns, share.columns(call.prepare.vocab_size));
  }
  return shape;
}

void expect_budget(std::string_view verb, std::size_t budget, std::size_t least, bool sharded) {
  if (budget >= least) return;
  refuse(verb, "the workspace budget is ", budget, " bytes", sharded ? " on one of the ranks" : "",
         "; this call needs at least ", least);
}

}  // namespace

CallLayout::CallLayout(std::string_view verb, const Call& call, const Tools& tools,
                       const Ranks* ranks, std::optional<std::size_t> budget)
    : call_(call), tools_(tools), shape_(largest_of_any_rank(call, ranks)) {
  const bool sharded = ranks != nullptr;
  if (sharded) budget = ranks->least_budget;
  if (!call.linear) {
    if (shape_.rows * tools.backend.schedule().slices(shape_) > most_rows) {
      refuse(verb, "logits has ", shape_.rows, " rows of ", shape_.width,
             " columns, too many for one launch; split the batch");
    }
    if (budget) expect_budget(verb, *budget, bytes(), sharded);
    return;
  }
  const BlockPlanner planner(call.linear, shape_, call.work, tools,
                             [&](const Blocking& blocking) { return bytes(blocking); });
  blocking_ = planner.whole();
  if (bytes() <= std::min(budget.value_or(default_budget), most_useful_budget)) return;
  const std::size_t least = planner.least_bytes();
  if (!budget) budget = std::max(default_budget, 2 * least);
  expect_budget(verb, *budget, least, sharded);
  blocking_ = planner.choose(std::min(*budget, least + most_useful_budget));
}

std::size_t CallLayout::bytes(const Blocking& blocking) const {
  Arena counter;
  lay_out(blocking, counter);
  return counter.used();
}

CallLayout::Parts CallLayout::place(void* workspace, SharedState* state) const {
  Arena arena(workspace);
  Parts parts = lay_out(blocking_, arena);
  parts.rows.state = state;
  return parts;
}

CallLayout::Parts CallLayout::lay_out(const Blocking& blocking, Arena& arena) const {
  const std::int64_t count = shape_.rows;
  const RowMemory rows{count, arena.take<RowTask>(count),
                       call_.saved != nullptr ? call_.saved : arena.take<RowStatistics>(count),
                       arena.take<RowSums>(RowMemory::teams(count))};
  if (!call_.linear)
    return {rows, Sweeper(tools_.backend, tools_.communicator, shape_, false, arena)};
  return {rows, BlockedSweep(tools_, call_.linear, shape_, call_.work, blocking, arena)};
}

}  // namespace kloss::detail
