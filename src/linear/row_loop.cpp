#include "linear/row_loop.hpp"

#include <algorithm>
#include <numeric>

#include "linear/blocks.hpp"

namespace kloss::detail {
namespace {

/// Copies records as if they were rows of floats.
template <class Record>
CopyJob move_records(Record* source, const int* source_order, Record* target,
                     const int* target_order, std::int64_t count) {
  constexpr std::int64_t width = sizeof(Record) / sizeof(float);
  return {{{source, width}, source_order}, {{target, width}, target_order}, count, width};
}

}  // namespace

RowLoop::RowLoop(const Backend& backend, const LinearCall& call, const ChosenSteps& chosen,
                 Work work, std::int64_t rows, std::int64_t group_rows, Arena& arena)
    : backend_(backend),
      call_(call),
      chosen_(chosen),
      work_(work),
      group_rows_(group_rows),
      order_(arena.take<int>(call.skip_dropped_rows ? rows : 0)),
      tasks_(arena.take<RowTask>(call.skip_dropped_rows ? rows : 0)),
      statistics_(arena.take<PackedStatistics>(call.skip_dropped_rows ? rows : 0)) {}

RowLoop::Split RowLoop::run(const Block& whole, const RowMemory& memory,
                            const std::function<void(const RowGroup&)>& sweep) const {
  std::vector<int> order;
  const RowGroup all{memory, 0, nullptr};
  const Split split =
      call_.skip_dropped_rows ? reorder(memory, order) : Split{all, all.part({memory.rows, 0})};
  if (call_.function != nullptr && split.skipped.count() > 0)
    call_.function->write_terms(split.skipped.memory);

  const std::int64_t rows = split.swept.count();
  const std::int64_t groups = std::max<std::int64_t>(1, divide_up(rows, group_rows_));
  const std::int64_t step = std::min(group_rows_, rows_per_group(rows, groups));
  std::int64_t callers_first = 0;
  for (std::int64_t index = 0; index == 0 || index * step < rows; ++index) {
    RowGroup group = split.swept.part(Range::part(index, step, rows));
    const std::int64_t next = (index + 1) * step;
    group.last = next >= rows;
    const std::int64_t callers_end = group.last ? memory.rows : order.empty() ? next : order[next];
    group.callers_rows = {callers_first, callers_end - callers_first};
    callers_first = callers_end;
    sweep(group);
  }

  if (work_.statistics && call_.skip_dropped_rows) {
    chosen_.compute_terms(split.skipped.block_of(whole, {}), split.skipped.memory);
    launch(backend_, move_records(tasks_, nullptr, memory.tasks, order_, memory.rows));
    launch(backend_, move_records(statistics_, nullptr, memory.statistics, order_, memory.rows));
  }
  return split;
}

RowLoop::Split RowLoop::reorder(const RowMemory& memory, std::vector<int>& order) const {
  const std::int64_t rows = memory.rows;
  std::vector<RowTask> tasks(rows);
  backend_.copy_to_host(tasks.data(), memory.tasks, rows * sizeof(RowTask));
  order.resize(rows);
  std::iota(order.begin(), order.end(), 0);
  // A bad row stays, so that ranks which disagree about it still have the same number of rows.
  const auto counts = [&](int row) { return tasks[row].label.column != ignored_row; };
  const auto swept = std::stable_partition(order.begin(), order.end(), counts) - order.begin();
  backend_.copy_from_host(order_, order.data(), rows * sizeof(int));

  launch(backend_, move_records(memory.tasks, order_, tasks_, nullptr, rows));
  if (work_.statistics) {
    backend_.fill(statistics_, rows * sizeof(PackedStatistics), 0);
  } else {
    launch(backend_, move_records(memory.statistics, order_, statistics_, nullptr, rows));
  }
  const RowGroup all{
      {rows, tasks_, statistics_, memory.team_sums, memory.state, memory.report}, 0, order_};
  return {all.part({0, swept}), all.part({swept, rows - swept})};
}

}  // namespace kloss::detail
