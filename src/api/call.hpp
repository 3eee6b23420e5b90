// A request that has been checked, as the jobs that carry it out.
#pragma once

#include "api/checker.hpp"
#include "linear/linear_call.hpp"
#include "sweep/chosen_jobs.hpp"
#include "sweep/ranks.hpp"

namespace kloss::detail {

struct Call {
  Block block;
  LinearCall linear;
  ChosenCall chosen;
  PrepareJob prepare;
  FinishJob finish;
  PackedStatistics* saved = nullptr;
  Work work;
};

/// Throws std::invalid_argument for anything that the kernels could not honour. `ranks` is null
/// unless the vocabulary is sharded.
Call check_request(const Request& request, Checker& checker, const Ranks* ranks, bool has_epilogue);

/// Whether an epilogue GEMM can make such a student's logits, given rows on 16-byte boundaries.
/// It has `two_softmaxes` with a teacher's logits, or with a temperature for the divergence alone.
bool epilogue_serves(Type type, std::int64_t features, bool two_softmaxes);

// An array that has been checked, as kernels read it.

/// A vector is any number of equal rows.
inline Matrix matrix_of(const Input& array) {
  return {const_cast<void*>(array.data), array.rank == 2 ? array.stride[0] : 0, array.type};
}

/// A scalar is any number of equal elements.
inline Vector vector_of(const Input& array) {
  if (!array) return {};
  const bool scalar = array.rank == 0 || array.extent[0] == 1;
  return {const_cast<void*>(array.data), scalar ? 0 : array.stride[0], array.type};
}

}  // namespace kloss::detail
