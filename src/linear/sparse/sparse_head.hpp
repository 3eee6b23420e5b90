#pragma once

#include "linear/sparse/long_rows.hpp"
#include "linear/sparse/weighted_sums.hpp"
#include "rows/merger.hpp"

namespace kloss::detail {

/// A linear source whose softmax is restricted to chosen columns. It reads only those rows of the
/// weight, and takes all rows at once. Only its LongRows, if it has any, need GEMMs and blocks.
class SparseHead {
 public:
  /// Whether an int can number the call's entries and teams. `shape` is as in HeadSetup.
  static bool can_number(const Block& shape, const LinearCall& call, const ChosenCall& chosen);
  static bool has_long_rows(const Resources& resources, const LinearCall& call,
                            const ChosenCall& chosen);

  /// Takes its memory from `arena`.
  SparseHead(const HeadSetup& setup, Arena& arena);

  void run(const Block& whole, const RowMemory& memory) const;

 private:
  void differentiate(const Block& whole, const RowMemory& memory) const;
  ColumnIndex sort_by_column(const Block& whole) const;
  void sum_columns(const Block& whole, ColumnIndex index, const Matrix& source, int features,
                   const Sink& sink) const;

  HeadSetup setup_;
  const Backend& backend_;
  Merger merger_;
  std::uint32_t* words_;
  HiddenGradient hidden_;
  int most_entries_;  ///< in a row that is not long
  std::unique_ptr<const LongRows> long_rows_;
  Runs runs_[2]{};  ///< each merge reads one, and writes the other
  int* starts_ = nullptr;
  int most_stretches_ = 0;
  float* stretch_sums_ = nullptr;
};

}  // namespace kloss::detail
