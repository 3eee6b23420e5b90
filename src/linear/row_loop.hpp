// The loop of a linear call over its rows, a group at a time.
#pragma once

#include <functional>

#include "chosen/chosen_steps.hpp"
#include "linear/linear_call.hpp"
#include "rows/copy.hpp"

namespace kloss::detail {

/// Rows that are consecutive in the loop's order.
struct RowGroup {
  RowMemory memory;
  std::int64_t first;
  const int* order;  ///< the caller's index of each row of the loop, or null if they are the same
  bool last = false;
  /// What token_loss's function gets for this group: its rows, and the skipped ones up to the next.
  Range callers_rows{};

  std::int64_t count() const { return memory.rows; }

  /// These rows of one of the caller's matrices.
  Rows of(const Matrix& matrix) const {
    return order == nullptr ? Rows{matrix.from(first)} : Rows{matrix, order + first};
  }

  RowGroup part(const Range& range) const {
    return {memory.part(range), first + range.first, order};
  }

  /// The part of the call's block that has these rows and `columns`. Its matrices are not adjusted.
  Block block_of(Block whole, const Range& columns) const {
    whole.rows = count();
    whole.tasks = memory.tasks;
    whole.chosen.logits += first * whole.chosen.count;
    whole.columns = whole.width = static_cast<int>(columns.count);
    whole.first_column += static_cast<int>(columns.first);
    return whole;
  }

  /// `job`, changed to write zeros for the rows that have no gradient.
  CopyJob zeroing_ignored(CopyJob job) const {
    job.tasks = memory.tasks;
    job.denominators = &memory.state->denominators;
    return job;
  }
};

/// With `skip_dropped_rows`, the loop moves the ignored rows to the end and leaves them out. It
/// must then wait for the device, since the host sizes the GEMMs.
class RowLoop {
 public:
  struct Split {
    RowGroup swept;
    RowGroup skipped;
  };

  RowLoop(const Backend& backend, const LinearCall& call, const ChosenSteps& chosen, Work work,
          std::int64_t rows, std::int64_t group_rows, Arena& arena);

  /// Calls `sweep` for each group, in rising order. Even a call without rows has one group, which
  /// joins the collectives and clears the gradients.
  Split run(const Block& whole, const RowMemory& memory,
            const std::function<void(const RowGroup&)>& sweep) const;

 private:
  /// Fills `order` with the caller's index of each row, the ignored rows last.
  Split reorder(const RowMemory& memory, std::vector<int>& order) const;

  const Backend& backend_;
  const LinearCall& call_;
  ChosenSteps chosen_;
  Work work_;
  std::int64_t group_rows_;
  int* order_;
  RowTask* tasks_;
  PackedStatistics* statistics_;
};

}  // namespace kloss::detail
