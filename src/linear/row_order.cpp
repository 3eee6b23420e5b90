#include "linear/row_order.hpp"

#include <algorithm>
#include <numeric>
#include <vector>

namespace kloss::detail {
namespace {

/// Records are moved as rows of floats.
template <class Record>
CopyJob move_records(Record* source, const int* source_order, Record* target,
                     const int* target_order, std::int64_t count) {
  constexpr std::int64_t width = sizeof(Record) / sizeof(float);
  return {{{source, width}, source_order}, {{target, width}, target_order}, count, width};
}

}  // namespace

RowOrder::RowOrder(const Backend& backend, bool skips_dropped_rows, std::int64_t rows, Arena& arena)
    : backend_(backend),
      skips_(skips_dropped_rows),
      order_(arena.take<int>(skips_ ? rows : 0)),
      tasks_(arena.take<RowTask>(skips_ ? rows : 0)),
      statistics_(arena.take<PackedStatistics>(skips_ ? rows : 0)) {}

RowOrder::Groups RowOrder::arrange(const RowMemory& memory, bool has_statistics) const {
  const std::int64_t rows = memory.rows;
  RowGroup all{memory, 0, nullptr};
  std::int64_t kept = rows;
  if (skips_) {
    std::vector<RowTask> tasks(rows);
    backend_.copy_to_host(tasks.data(), memory.tasks, rows * sizeof(RowTask));
    std::vector<int> order(rows);
    std::iota(order.begin(), order.end(), 0);
    // A row with a bad label stays, so that ranks which disagree about it have the same rows.
    const auto is_kept = [&](int row) { return tasks[row].label.column != dropped_row; };
    kept = std::stable_partition(order.begin(), order.end(), is_kept) - order.begin();
    backend_.copy_from_host(order_, order.data(), rows * sizeof(int));

    backend_.run(move_records(memory.tasks, order_, tasks_, nullptr, rows));
    if (has_statistics) {
      backend_.run(move_records(memory.statistics, order_, statistics_, nullptr, rows));
    } else {
      backend_.fill(statistics_, rows * sizeof(PackedStatistics), 0);
    }
    all = {{rows, tasks_, statistics_, memory.team_sums, memory.state, memory.report}, 0, order_};
  }
  return {all.part({0, kept}), all.part({kept, rows - kept})};
}

void RowOrder::restore(const RowMemory& memory) const {
  if (!skips_) return;
  backend_.run(move_records(tasks_, nullptr, memory.tasks, order_, memory.rows));
  backend_.run(move_records(statistics_, nullptr, memory.statistics, order_, memory.rows));
}

}  // namespace kloss::detail
