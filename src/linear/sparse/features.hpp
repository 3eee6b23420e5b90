// A thread's adjacent features of one row, whatever the row's alignment and length.
#pragma once

#include "simd/wide.hpp"

namespace kloss::detail {

using Features = Pack<float, 8>;

/// Features from `count` on are 0.
template <class T>
KLOSS_INLINE Features load_features(const T* source, int count) {
  if (count >= Features::parts && is_wide_aligned(source))
    return unpack(load_wide<T, Features::parts>(source));
  keep_branch();
  return Features::of([&](int i) { return i < count ? widen(source[i]) : 0; });
}

/// Writes or adds the first `count` of `values`.
template <class T>
KLOSS_INLINE void store_features(T* target, int count, Features values, bool accumulate) {
  if (accumulate) values = values + load_features(target, count);
  if (count >= Features::parts && is_wide_aligned(target))
    return store_wide(target, pack<T>(values));
  KLOSS_UNROLL
  for (int i = 0; i < Features::parts; ++i) {
    if (i < count) target[i] = narrow<T>(values.part[i]);
  }
}

/// Whether all of a matrix's features can be loaded in 16-byte accesses.
inline bool has_wide_features(const Matrix& matrix, int features) {
  return matrix.is_aligned() && features % Features::parts == 0;
}

}  // namespace kloss::detail
