// The loop of a linear call over its rows, a group at a time.
#pragma once

#include <functional>

#include "linear/head_setup.hpp"
#include "linear/skipping/partition.hpp"
#include "rows/copy.hpp"

namespace kloss::detail {

/// Rows that are consecutive in the loop's order.
struct RowGroup {
  RowMemory memory;
  std::int64_t first;
  const int* order;  ///< the caller's index of each row of the loop, or null if they are the same
  LiveRows live{};
  bool is_kept = false;  ///< in LinearSource::kept
  bool last = false;

  std::int64_t count() const { return memory.rows; }

  /// These rows of one of the caller's matrices.
  Rows of(const Matrix& matrix) const {
    return order == nullptr ? Rows{matrix.from(first)} : Rows{matrix, order + first};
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

/// To skip ignored rows, the loop moves them to the end. They stay in their groups, and only the
/// GEMMs leave them out. So all ranks run the same collectives, whatever their labels are.
class RowLoop {
 public:
  RowLoop(const HeadSetup& setup, Arena& arena);

  /// The caller's index of each row of the loop, or null if the call does not skip ignored rows.
  const int* order() const { return partition_.order; }
  /// Writes that order. The arguments are those of Partition::run.
  template <class IsLive>
  void put_first(const IsLive& is_live, bool has_first) const {
    if (order() != nullptr) partition_.run(backend_, is_live, has_first);
  }

  /// Calls `sweep` for each group, in rising order, and returns all rows. Even a call without rows
  /// has one group, which joins the collectives and clears the gradients.
  RowGroup run(const RowMemory& memory, const std::function<void(const RowGroup&)>& sweep) const;

 private:
  const Backend& backend_;
  const LinearCall& call_;
  std::int64_t group_rows_;
  Partition partition_;
};

}  // namespace kloss::detail
