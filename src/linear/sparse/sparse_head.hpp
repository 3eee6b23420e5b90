#pragma once

#include "linear/head_setup.hpp"
#include "linear/hidden_gradient.hpp"
#include "linear/sparse/weighted_sums.hpp"
#include "rows/merger.hpp"

namespace kloss::detail {

/// A linear source whose softmax is restricted to few chosen columns. It reads only those rows of
/// the weight, runs no GEMM, and takes all rows at once.
class SparseHead {
 public:
  /// Whether this serves such a call, and is faster than the GEMMs. `shape` is as in HeadSetup.
  static bool suits(const Resources& resources, const Block& shape, const ChosenCall& chosen,
                    int features);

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
  Runs runs_[2]{};  ///< each merge reads one, and writes the other
  int* starts_ = nullptr;
  int stretch_ = 0;
  float* stretch_sums_ = nullptr;
};

}  // namespace kloss::detail
