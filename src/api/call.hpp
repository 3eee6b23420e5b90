// A request that has been checked, as the jobs that carry it out.
#pragma once

#include "api/checks/checker.hpp"
#include "chosen/chosen_call.hpp"
#include "linear/linear_call.hpp"
#include "linear/resources.hpp"
#include "rows/ranks.hpp"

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
Call check_request(const Request& request, Checker& checker, const Ranks* ranks,
                   const Resources& resources);

// An array that has been checked, as kernels read it.

/// A vector becomes a matrix with a pitch of 0, so that every row is the vector.
inline Matrix matrix_of(const Input& array) {
  return {const_cast<void*>(array.data), array.rank == 2 ? array.stride[0] : 0, array.type};
}

/// A scalar becomes a vector with a stride of 0.
inline Vector vector_of(const Input& array) {
  if (!array) return {};
  const bool scalar = array.rank == 0 || array.extent[0] == 1;
  return {const_cast<void*>(array.data), scalar ? 0 : array.stride[0], array.type};
}

inline Number value_of(const Factor& factor, double if_absent = 1) {
  return {vector_of(factor.array), factor.number.value_or(if_absent)};
}

template <class Array>
Terms<Vector> vectors_of(const Terms<Array>& arrays) {
  Terms<Vector> vectors;
  for_each_term([](Vector& vector, const Array& array) { vector = vector_of(array); }, vectors,
                arrays);
  return vectors;
}

}  // namespace kloss::detail
