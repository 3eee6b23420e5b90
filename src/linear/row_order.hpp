// The order in which a linear call takes its rows: the caller's, or the kept ones first.
#pragma once

#include "linear/gemm.hpp"
#include "sweep/arena.hpp"

namespace kloss::detail {

/// Consecutive rows of that order.
struct RowGroup {
  RowMemory memory;
  std::int64_t first;
  const int* order;   ///< each row's number in the caller's arrays, or null if that is its own
  bool last = false;  ///< of the groups that a call takes in turn

  std::int64_t count() const { return memory.rows; }

  /// These rows of one of the caller's matrices.
  Rows of(const Matrix& matrix) const {
    return order == nullptr ? Rows{matrix.from(first)} : Rows{matrix, order + first};
  }

  RowGroup part(const Range& range) const {
    return {{range.count, memory.tasks + range.first, memory.statistics + range.first,
             memory.team_sums, memory.state, memory.report},
            first + range.first,
            order};
  }

  /// These rows and some columns of the call's block, without its matrices.
  Block block_of(Block whole, const Range& columns) const {
    whole.rows = count();
    whole.tasks = memory.tasks;
    whole.chosen.logits += first * whole.chosen.count;
    whole.columns = whole.width = static_cast<int>(columns.count);
    whole.first_column += static_cast<int>(columns.first);
    return whole;
  }

  /// `job`, with zeros for the rows that have no gradient.
  CopyJob cleaning(CopyJob job) const {
    job.tasks = memory.tasks;
    job.denominators = &memory.state->denominators;
    return job;
  }
};

class RowOrder {
 public:
  struct Groups {
    RowGroup kept;
    RowGroup left_out;
  };

  RowOrder(const Backend& backend, bool skips_dropped_rows, std::int64_t rows, Arena& arena);

  /// If dropped rows are skipped, this waits for the device: the host sizes the products.
  Groups arrange(const RowMemory& memory, bool has_statistics) const;
  /// Puts what the sweeps found out about each row back in the caller's order.
  void restore(const RowMemory& memory) const;

 private:
  const Backend& backend_;
  bool skips_;
  int* order_;
  RowTask* tasks_;
  PackedStatistics* statistics_;
};

}  // namespace kloss::detail
