#include "linear/row_loop.hpp"

#include <algorithm>

namespace kloss::detail {

RowLoop::RowLoop(const HeadSetup& setup, Arena& arena)
    : backend_(setup.resources.backend), call_(setup.call), group_rows_(setup.blocking.rows) {
  if (!call_.skipping.ignored_rows) return;
  // The function of token_loss is given a range of the caller's rows, so none may leave its group.
  const std::int64_t rows = setup.shape.rows;
  partition_ = Partition::take(arena, rows, call_.function != nullptr ? group_rows_ : rows);
}

RowGroup RowLoop::run(const RowMemory& memory,
                      const std::function<void(const RowGroup&)>& sweep) const {
  const std::int64_t rows = memory.rows;
  const auto reader = order() != nullptr && rows > 0 ? call_.skipping.reader : Skipping::nobody;
  std::vector<int> ends(reader == Skipping::host ? partition_.spans() : 0);
  if (!ends.empty()) backend_.copy_to_host(ends.data(), partition_.ends, ends.size() * sizeof(int));

  const std::int64_t kept = call_.kept_rows();
  std::int64_t first = 0;
  do {
    const std::int64_t count = std::min(group_rows_, (first < kept ? kept : rows) - first);
    RowGroup group{memory.part({first, count}), first, order(), {count}};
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
  return {memory, 0, order()};
}

}  // namespace kloss::detail
