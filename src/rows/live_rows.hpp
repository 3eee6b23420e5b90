#pragma once

#include <cstdint>

#include "simd/scalar.hpp"

namespace kloss::detail {

/// How many of a group's first rows its GEMMs must cover. The host may know only a bound.
struct LiveRows {
  /// A GEMM that reads the count on the device may cover rows up to a multiple of this.
  static constexpr int granule = 256;

  std::int64_t most = 0;
  const int* end = nullptr;  ///< if given, the live rows end at this index, which a kernel wrote
  int first = 0;             ///< the index of the group's first row

  /// For kernels.
  KLOSS_INLINE int count() const {
    const auto bound = static_cast<int>(most);
    return end == nullptr ? bound : Least{}(bound, Greatest{}(*end - first, 0));
  }
};

}  // namespace kloss::detail
