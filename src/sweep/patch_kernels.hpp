// Between a block and its rows' chosen columns. Each index is one of those.
#pragma once

#include "lanes/wide.hpp"
#include "sweep/chosen_jobs.hpp"

namespace kloss::detail {

KLOSS_INLINE void pick_logit(const Block& block, std::int64_t row, std::int64_t entry) {
  const int column = block.place_of(block.chosen.of(block.tasks[row])[entry]);
  if (column == no_column) return;
  block.chosen.logits[row * block.chosen.count + entry] = element(block.student, row, column);
}

struct PickKernel {
  PickJob job;

  KLOSS_INLINE void operator()(std::int64_t index) const {
    const Block& block = job.block;
    const std::int64_t row = index / block.chosen.count;
    if (!block.tasks[row].skipped()) pick_logit(block, row, index % block.chosen.count);
  }
};

struct PatchKernel {
  PatchJob job;

  KLOSS_INLINE void operator()(std::int64_t index) const {
    const Block& block = job.block;
    const std::int64_t row = index / block.chosen.count;
    const RowTask& task = block.tasks[row];
    if (!task.has_gradient(*block.denominators)) return;
    const std::int64_t entry = index % block.chosen.count;
    const int* const columns = block.chosen.of(task);
    const int column = block.place_of(columns[entry]);
    if (column == no_column || (entry > 0 && columns[entry - 1] == columns[entry])) return;
    float value = job.patches[index] * block.denominators->gradient_scale;
    if (job.factors != nullptr && value != 0) value /= job.factors[row];
    with_storage(block.gradient.type, [&]<class T>(T) {
      *reinterpret_cast<T*>(block.gradient.at(row, column)) = narrow<T>(value);
    });
  }
};

}  // namespace kloss::detail
