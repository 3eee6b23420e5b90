// Elements in memory, whose type is known only at run time.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kloss/array.hpp"
#include "simd/scalar.hpp"

namespace kloss::detail {

constexpr KLOSS_INLINE Type type_of_storage(float /*value*/) { return Type::float32; }
constexpr KLOSS_INLINE Type type_of_storage(bfloat16 /*value*/) { return Type::bfloat16; }
constexpr KLOSS_INLINE Type type_of_storage(float16 /*value*/) { return Type::float16; }

template <class T>
inline constexpr Type storage_type = type_of_storage(T{});

template <class Integer>
KLOSS_INLINE constexpr Integer divide_up(Integer count, std::type_identity_t<Integer> group) {
  return (count + group - 1) / group;
}

template <class Integer>
KLOSS_INLINE constexpr Integer round_up(Integer count, std::type_identity_t<Integer> multiple) {
  return divide_up(count, multiple) * multiple;
}

/// Null for a number that is no Type.
constexpr const char* name_of(Type type) {
  switch (type) {
    case Type::float32: return "float32";
    case Type::bfloat16: return "bfloat16";
    case Type::float16: return "float16";
    case Type::float64: return "float64";
    case Type::int32: return "int32";
    case Type::int64: return "int64";
    case Type::boolean: return "bool";
  }
  return nullptr;
}

KLOSS_INLINE int size_of(Type type) {
  switch (type) {
    case Type::boolean: return 1;
    case Type::bfloat16:
    case Type::float16: return 2;
    case Type::float32:
    case Type::int32: return 4;
    case Type::float64:
    case Type::int64: return 8;
  }
  unreachable();
}

/// Calls `use` with a value of the C++ type that stores logits of `type`.
KLOSS_CALLS_EITHER_SIDE
template <class Use>
KLOSS_INLINE auto with_storage(Type type, Use use) {
  switch (type) {
    case Type::float32: return use(float{});
    case Type::bfloat16: return use(bfloat16{});
    case Type::float16: return use(float16{});
    case Type::float64:
    case Type::int32:
    case Type::int64:
    case Type::boolean: break;
  }
  unreachable();
}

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
    switch (type) {
      case Type::int64: return as<std::int64_t>(index);
      case Type::int32: return as<std::int32_t>(index);
      case Type::boolean: return as<std::uint8_t>(index);
      case Type::float32:
      case Type::float64:
      case Type::bfloat16:
      case Type::float16: break;
    }
    unreachable();
  }

  KLOSS_INLINE double real(std::int64_t index) const {
    if (type == Type::float32) return as<float>(index);
    return type == Type::float64 ? as<double>(index) : static_cast<double>(integer(index));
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

/// Rows of adjacent elements, `pitch` elements apart.
struct Matrix {
  void* data = nullptr;
  std::int64_t pitch = 0;
  Type type = Type::float32;

  KLOSS_INLINE char* at(std::int64_t row, std::int64_t column = 0) const {
    return static_cast<char*>(data) + (row * pitch + column) * size_of(type);
  }

  KLOSS_INLINE Vector row(std::int64_t index) const {
    return {data == nullptr ? nullptr : at(index), 1, type};
  }

  /// Whether rows start on 16-byte boundaries.
  bool is_aligned() const {
    return reinterpret_cast<std::uintptr_t>(data) % 16 == 0 && pitch * size_of(type) % 16 == 0;
  }

  /// The submatrix that starts at this row and column.
  Matrix from(std::int64_t row, std::int64_t column = 0) const {
    return {data == nullptr ? nullptr : at(row, column), pitch, type};
  }
};

/// The vector's values if it is present, and otherwise `constant` at every index.
struct Number {
  Vector vector;
  double constant = 1;

  KLOSS_INLINE double at(std::int64_t index) const {
    return vector ? vector.real(index) : constant;
  }
};

}  // namespace kloss::detail
