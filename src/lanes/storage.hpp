// Elements in memory, whose type is known only at run time.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kloss/array.hpp"
#include "lanes/scalar.hpp"

namespace kloss::detail {

template <class T>
inline constexpr Type storage_type = std::is_same_v<T, float>      ? Type::float32
                                     : std::is_same_v<T, bfloat16> ? Type::bfloat16
                                                                   : Type::float16;

template <class Integer>
KLOSS_INLINE constexpr Integer divide_up(Integer count, std::type_identity_t<Integer> group) {
  return (count + group - 1) / group;
}

KLOSS_INLINE constexpr int size_of(Type type) {
  if (type == Type::float32 || type == Type::int32) return 4;
  if (type == Type::bfloat16 || type == Type::float16) return 2;
  return type == Type::boolean ? 1 : 8;
}

/// Calls `use` with a value of the C++ type that stores `type`: float32, bfloat16 or float16.
#if defined(__NVCC__) && !defined(KLOSS_HOST_VECTORS)
#pragma nv_exec_check_disable
#endif
template <class Use>
KLOSS_INLINE auto with_storage(Type type, Use use) {
  if (type == Type::float32) return use(float{});
  if (type == Type::bfloat16) return use(bfloat16{});
  return use(float16{});
}

/// Rows of adjacent elements, `pitch` elements apart.
struct Matrix {
  void* data = nullptr;
  std::int64_t pitch = 0;
  Type type = Type::float32;

  KLOSS_INLINE char* at(std::int64_t row, std::int64_t column = 0) const {
    return static_cast<char*>(data) + (row * pitch + column) * size_of(type);
  }

  /// The part that starts at an element.
  Matrix from(std::int64_t row, std::int64_t column = 0) const {
    return {data == nullptr ? nullptr : at(row, column), pitch, type};
  }
};

/// Numbers `stride` elements apart: float32, float64, int32, int64 or boolean. Absent if null.
struct Vector {
  void* data = nullptr;
  std::int64_t stride = 0;
  Type type = Type::float32;

  KLOSS_INLINE explicit operator bool() const { return data != nullptr; }

  template <class T>
  KLOSS_INLINE T& as(std::int64_t index) const {
    return static_cast<T*>(data)[index * stride];
  }

  KLOSS_INLINE std::int64_t integer(std::int64_t index) const {
    if (type == Type::int64) return as<std::int64_t>(index);
    if (type == Type::int32) return as<std::int32_t>(index);
    return as<std::uint8_t>(index);
  }

  KLOSS_INLINE double real(std::int64_t index) const {
    if (type == Type::float32) return as<float>(index);
    if (type == Type::float64) return as<double>(index);
    return static_cast<double>(integer(index));
  }

  /// The `set_` functions do nothing to an absent vector.
  KLOSS_INLINE void set_integer(std::int64_t index, std::int64_t value) const {
    if (data == nullptr) return;
    if (type == Type::int64) {
      as<std::int64_t>(index) = value;
    } else {
      as<std::int32_t>(index) = static_cast<std::int32_t>(value);
    }
  }

  KLOSS_INLINE void set_float(std::int64_t index, double value) const {
    if (data != nullptr) as<float>(index) = static_cast<float>(value);
  }
};

/// A vector, or else the same number at every index.
struct Number {
  Vector vector;
  double constant = 1;

  KLOSS_INLINE double at(std::int64_t index) const {
    return vector ? vector.real(index) : constant;
  }
};

}  // namespace kloss::detail
