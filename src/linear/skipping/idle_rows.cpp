#include "linear/skipping/idle_rows.hpp"

#include "linear/skipping/idle_row_jobs.hpp"

namespace kloss::detail {

IdleRows::IdleRows(const Backend& backend, const Skipping& skipping, const LossSpec& spec,
                   std::int64_t group_rows, Arena& arena)
    : backend_(backend), skipping_(skipping), spec_(spec) {
  if (!skipping.idle_rows) return;
  partition_ = Partition::take(arena, group_rows, group_rows);
  places_ = arena.take<int>(group_rows);
}

Packing IdleRows::pack(const RowGroup& rows, const Matrix& values, const Range& columns) const {
  if (!skipping_.idle_rows || skipping_.reader == Skipping::nobody || rows.count() == 0)
    return {rows.live};
  Partition partition = partition_;
  partition.rows = rows.count();
  if (columns.first == 0)
    partition.run(backend_, IsNotIdle{spec_, rows.memory, places_}, rows.first == 0);
  launch(backend_, FillHolesJob{partition, places_, values, static_cast<int>(columns.count)});
  if (skipping_.reader == Skipping::device) return {{rows.count(), partition.ends}, places_};
  int live = 0;
  backend_.copy_to_host(&live, partition.ends, sizeof live);
  return {{live}, places_};
}

}  // namespace kloss::detail
