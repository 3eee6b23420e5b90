#pragma once

#include <algorithm>

#include "simd/vector_storage.hpp"

namespace kloss::detail {

/// Reads and writes a row of a matrix, chunk by chunk.
class VectorRow {
 public:
  KLOSS_INLINE VectorRow(const Matrix& matrix, std::int64_t row, int columns)
      : first_(matrix.at(row)), type_(matrix.type), columns_(columns) {}

  /// Lanes past the row's end hold -inf.
  KLOSS_INLINE HostLanes load(int column) const {
    return with_storage(type_, [&]<class T>(T) KLOSS_LAMBDA_INLINE {
      const char* source = first_ + column * sizeof(T);
      T rest[HostLanes::width];
      if (column + HostLanes::width > columns_) [[unlikely]] {
        source = pad(source, columns_ - column, rest);
      }
      return load_lanes<T>(source);
    });
  }

  /// Leaves out the lanes past the row's end.
  KLOSS_INLINE void store(int column, const HostLanes& values) const {
    with_storage(type_, [&]<class T>(T) KLOSS_LAMBDA_INLINE {
      char* const target = first_ + column * sizeof(T);
      if (column + HostLanes::width <= columns_) [[likely]] {
        store_lanes<T>(target, values);
      } else {
        char rest[HostLanes::width * sizeof(T)];
        store_lanes<T>(rest, values);
        std::memcpy(target, rest, (columns_ - column) * sizeof(T));
      }
    });
  }

  /// Prefetches the chunk that lies `ahead` bytes past `column`.
  template <int kLocality>
  KLOSS_INLINE void prefetch(int column, int ahead) const {
    const int size = size_of(type_);
    const auto address = reinterpret_cast<std::uintptr_t>(first_) + std::int64_t{column} * size;
    KLOSS_UNROLL
    for (int byte = 0; byte < HostLanes::width * size; byte += cache_line_bytes) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie outside the array
      __builtin_prefetch(reinterpret_cast<const void*>(address + ahead + byte), 0, kLocality);
    }
  }

 private:
  template <class T>
  [[gnu::noinline]] static const char* pad(const char* source, int count, T* rest) {
    std::fill_n(rest, HostLanes::width, T(-infinity));
    return static_cast<const char*>(std::memcpy(rest, source, count * sizeof(T)));
  }

  char* first_;
  Type type_;
  int columns_;
};

}  // namespace kloss::detail
