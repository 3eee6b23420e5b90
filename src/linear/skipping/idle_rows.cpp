#include "linear/skipping/idle_rows.hpp"

namespace kloss::detail {

IdleRows::IdleRows(const Backend& backend, const Skipping& skipping, const LossSpec& spec,
                   std::int64_t group_rows, Arena& arena)
    : backend_(backend), skipping_(skipping) {
  if (!skipping.idle_rows) return;
  partition_ = Partition::take(arena, group_rows, group_rows);
  partition_.by_gradient = true;
  partition_.spec = spec;
  places_ = arena.take<int>(group_rows);
}

Packing IdleRows::pack(const RowGroup& rows, const Matrix& values, const Range& columns) const {
  if (!skipping_.idle_rows || skipping_.reader == Skipping::nobody || rows.count() == 0)
    return {rows.live};
  Partition partition = partition_;
  partition.memory = rows.memory;
  partition.least_live = rows.first == 0 ? 1 : 0;
  if (columns.first == 0) {
    launch(backend_, CountLiveJob{partition, places_});
    launch(backend_, OrderRowsJob{partition, places_});
  }
  launch(backend_, FillHolesJob{partition, places_, values, static_cast<int>(columns.count)});
  if (skipping_.reader == Skipping::device) return {{rows.count(), partition.ends}, places_};
  int live = 0;
  backend_.copy_to_host(&live, partition.ends, sizeof live);
  return {{live}, places_};
}

}  // namespace kloss::detail
