#pragma once

#include <cstdint>

#include "sweep/schedule.hpp"

namespace kloss::detail {

/// The host's kernels for one type of logits. They are compiled apart from Kokkos, because a device
/// compiler cannot read their vector types.
struct HostRows {
  const char* instructions;
  /// Runs a pass over the rows [first, last) on the calling thread.
  void (*run)(const Block& block, const Pass& pass, std::int64_t first, std::int64_t last);
};

/// The fastest that this processor can run.
HostRows best_host_rows(Type student);

/// The copies that cmake/HostKernels.cmake may build. Each needs the instructions of its name.
enum class HostCopy { only, plain, avx2, avx512 };

template <HostCopy kCopy, class Student>
HostRows built_host_rows();

}  // namespace kloss::detail
