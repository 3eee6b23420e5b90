#pragma once

#include "linear/row_loop.hpp"

namespace kloss::detail {

/// Where a group's rows are in the gradient's GEMMs.
struct Packing {
  LiveRows live;
  const int* places = nullptr;  ///< of each row, or null if none has moved
};

/// Leaves the rows whose gradient is 0, such as a policy's clipped tokens, out of the gradient's
/// GEMMs. They are known only after the logits' GEMM, so live rows are moved into their places.
class IdleRows {
 public:
  /// `spec` is that of the rows' statistics.
  IdleRows(const Backend& backend, const Skipping& skipping, const LossSpec& spec,
           std::int64_t group_rows, Arena& arena);

  /// Packs one block of a group's gradient, in place. The group's first block decides how.
  Packing pack(const RowGroup& rows, const Matrix& values, const Range& columns) const;

 private:
  const Backend& backend_;
  Skipping skipping_;
  LossSpec spec_;
  Partition partition_;
  int* places_ = nullptr;
};

}  // namespace kloss::detail
