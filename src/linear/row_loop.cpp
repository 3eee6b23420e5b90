#include "linear/row_loop.hpp"

#include <algorithm>

#include "linear/blocks.hpp"

namespace kloss::detail {

RowLoop::RowLoop(const Backend& backend, const LinearCall& call, std::int64_t rows,
                 std::int64_t group_rows, Arena& arena)
    : backend_(backend), call_(call), group_rows_(group_rows) {
  if (!call.skipping.ignored_rows) return;
  // The function of token_loss is given a range of the caller's rows, so none may leave its group.
  partition_ = Partition::take(arena, rows, call.function != nullptr ? group_rows : rows);
  partition_.least_live = 1;
  marks_ = arena.take<int>(rows);
  tasks_ = arena.take<RowTask>(rows);
}

RowGroup RowLoop::start(const RowMemory& memory) const {
  RowGroup all{memory, 0, nullptr};
  if (!call_.skipping.ignored_rows || memory.rows == 0) return all;
  Partition partition = partition_;
  partition.memory = memory;
  launch(backend_, CountLiveJob{partition, marks_});
  launch(backend_, OrderRowsJob{partition, marks_, tasks_});
  all.memory.tasks = tasks_;
  all.order = partition.order;
  return all;
}

void RowLoop::run(const RowGroup& all, const std::function<void(const RowGroup&)>& sweep) const {
  const auto reader = all.order != nullptr ? call_.skipping.reader : Skipping::nobody;
  std::vector<int> ends(reader == Skipping::host ? partition_.spans() : 0);
  if (!ends.empty()) backend_.copy_to_host(ends.data(), partition_.ends, ends.size() * sizeof(int));

  const std::int64_t rows = all.count();
  const std::int64_t kept = call_.kept_rows();
  std::int64_t first = 0;
  do {
    const std::int64_t count = std::min(group_rows_, (first < kept ? kept : rows) - first);
    RowGroup group{all.memory.part({first, count}), first, all.order, {count}};
    group.is_kept = first < kept;
    group.last = first + count == rows;
    if (reader == Skipping::device) {
      group.live = {count, partition_.ends + first / partition_.span, static_cast<int>(first)};
    } else if (reader == Skipping::host) {
      group.live = {std::clamp<std::int64_t>(ends[first / partition_.span] - first, 0, count)};
    }
    sweep(group);
    first += count;
  } while (first < rows);
}

}  // namespace kloss::detail
