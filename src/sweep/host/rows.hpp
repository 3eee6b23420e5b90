// The host's schedule: each thread takes whole rows, so no result depends on the number of threads.
#pragma once

#include "sweep/pass.hpp"

namespace kloss::detail {

/// The host's kernels for one type of logits. They are compiled apart from Kokkos, because nvcc
/// cannot read their vector types.
struct HostRows {
  const char* instructions;
  /// Runs a pass over a range of rows on the calling thread.
  void (*run)(const Block& block, const Pass& pass, const Range& rows);
};

/// The fastest kernels that this processor can run.
HostRows best_host_rows(Type student);

/// The copies that cmake/HostKernels.cmake may build. Each needs the instructions that it names.
enum class HostCopy { only, plain, avx2, avx512 };

template <HostCopy kCopy, class Student>
HostRows built_host_rows();

/// Each index is a group of rows. Threads take groups as they become free, because ignored rows
/// come in long runs.
struct HostRowsJob {
  static constexpr const char* label = "kloss::host_rows";
  static constexpr bool host_only = true;
  static constexpr int groups_per_thread = 16;

  Block block;
  Pass pass;
  HostRows kernels;
  int threads;
  std::int64_t group = Greatest{}(std::int64_t{1}, block.rows / (threads * groups_per_thread));

  std::int64_t count() const { return divide_up(block.rows, group); }

  void operator()(std::int64_t index) const {
    kernels.run(block, pass, Range::part(index, group, block.rows));
  }
};

}  // namespace kloss::detail
