// Between a stored block and its rows' chosen columns. Each index is one entry of one row.
#pragma once

#include "rows/block.hpp"

namespace kloss::detail {

/// Copies out the chosen logits that lie in the block.
struct GatherJob {
  static constexpr const char* label = "kloss::gather_chosen";

  Block block;

  std::int64_t count() const { return block.rows * block.chosen.count; }

  KLOSS_INLINE void operator()(std::int64_t index) const {
    const std::int64_t row = index / block.chosen.count;
    if (!block.tasks[row].skipped()) block.gather_chosen(row, index % block.chosen.count);
  }
};

/// Writes the chosen columns' gradient over what the sweep has left in the block.
struct ScatterJob {
  static constexpr const char* label = "kloss::scatter_chosen";
  static constexpr bool chainable = true;

  Block block;
  const float* gradients;  ///< [rows, count], from a ChosenTermsJob
  const float* factors;    ///< if given, the block holds each row's gradient divided by its factor

  std::int64_t count() const { return block.rows * block.chosen.count; }

  KLOSS_INLINE void operator()(std::int64_t index) const {
    const std::int64_t row = index / block.chosen.count;
    const RowTask& task = block.tasks[row];
    if (!task.has_gradient(*block.denominators)) return;
    const std::int64_t entry = index % block.chosen.count;
    const int* const columns = block.chosen.of(task);
    const int column = block.place_of(columns[entry]);
    if (column == no_column || (entry > 0 && columns[entry - 1] == columns[entry])) return;
    float value = gradients[index] * block.denominators->gradient_scale;
    if (factors != nullptr && value != 0) value /= factors[row];
    with_storage(block.gradient.type, [&]<class T>(T) {
      *reinterpret_cast<T*>(block.gradient.at(row, column)) = narrow<T>(value);
    });
  }
};

}  // namespace kloss::detail
