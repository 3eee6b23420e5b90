#pragma once

#include "rows/row_memory.hpp"

namespace kloss::detail {

/// Saves each row's divergence in its task, before the student's own statistics replace the row's.
struct DivergenceJob {
  static constexpr const char* label = "kloss::divergence";

  LossSpec spec;
  RowMemory memory;

  std::int64_t count() const { return memory.rows; }

  KLOSS_INLINE void operator()(std::int64_t row) const {
    RowTask& task = memory.tasks[row];
    if (task.skipped()) return;
    task.chosen.divergence =
        Row(spec, task.label, memory.statistics[row].load(spec)).values().divergence;
  }
};

}  // namespace kloss::detail
