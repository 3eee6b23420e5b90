// Descriptions of the caller's memory. Any Kokkos::View of rank 0, 1 or 2 converts to one, so that
// kernels are compiled once, in the library, and never in the caller's files.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

#include "kloss/half.hpp"

namespace Kokkos {
struct LayoutLeft;
}

namespace kloss {

/// An element type. `boolean` is any one-byte integer, and true where it is not 0.
enum class Type { float32, bfloat16, float16, float64, int32, int64, boolean };

/// Which processors can access an array. Managed and pinned memory is `shared`.
enum class Memory { host, device, shared };

namespace detail {

template <class T>
concept view = requires(const T& array) {
  typename T::memory_space;
  array.data();
  array.stride(0);
};

template <class T>
Type type_of() {
  if constexpr (std::is_same_v<T, float>) {
    return Type::float32;
  } else if constexpr (std::is_same_v<T, double>) {
    return Type::float64;
  } else if constexpr (std::is_integral_v<T> && sizeof(T) == 1) {
    return Type::boolean;
  } else if constexpr (std::is_integral_v<T>) {
    static_assert(std::is_signed_v<T> && sizeof(T) >= 4, "kloss takes int32 and int64 integers");
    return sizeof(T) == 4 ? Type::int32 : Type::int64;
  } else {
    static_assert(sizeof(T) == 2, "kloss takes float, bfloat16 and float16 values");
    // The bits of 1 tell the two formats apart, whether the type is ours, Kokkos's or CUDA's.
    const T one(1.0F);
    std::uint16_t bits = 0;
    __builtin_memcpy(&bits, &one, sizeof bits);
    return bits == 0x3f80 ? Type::bfloat16 : Type::float16;
  }
}

template <class Space>
constexpr Memory memory_of() {
  if (!std::is_same_v<Space, typename Space::execution_space::memory_space>) return Memory::shared;
  return std::string_view(Space::name()) == "Host" ? Memory::host : Memory::device;
}

}  // namespace detail

/// A borrowed array. Strides count elements. The default value stands for an absent argument.
template <class Void>
struct Array {
  Void* data = nullptr;
  Type type = Type::float32;
  Memory memory = Memory::host;
  int rank = -1;
  std::array<std::int64_t, 2> extent{1, 1};
  std::array<std::int64_t, 2> stride{0, 0};

  Array() = default;

  Array(Void* first, Type element, Memory place, int dimensions,
        std::array<std::int64_t, 2> extents, std::array<std::int64_t, 2> strides)
      : data(first),
        type(element),
        memory(place),
        rank(dimensions),
        extent(extents),
        stride(strides) {}

  template <detail::view View>
  requires std::is_convertible_v<typename View::pointer_type, Void*> Array(const View& view)
      : data(view.data()),
        type(detail::type_of<typename View::non_const_value_type>()),
        memory(detail::memory_of<typename View::memory_space>()),
        rank(static_cast<int>(View::rank)) {
    static_assert(static_cast<int>(View::rank) <= 2, "kloss takes views of rank 0, 1 or 2");
    static_assert(static_cast<int>(View::rank) < 2 ||
                      !std::is_same_v<typename View::array_layout, Kokkos::LayoutLeft>,
                  "kloss needs a matrix's columns to be adjacent. Declare the view "
                  "Kokkos::LayoutRight; a CUDA view is column-major by default");
    if constexpr (static_cast<int>(View::rank) > 0) {
      for (int axis = 0; axis < rank; ++axis) {
        extent[axis] = static_cast<std::int64_t>(view.extent(axis));
        stride[axis] = static_cast<std::int64_t>(view.stride(axis));
      }
    }
  }

  /// An Output converts to an Input.
  template <class Writable>
  requires std::is_same_v<const Writable, Void> Array(const Array<Writable>& other)
      : Array(other.data, other.type, other.memory, other.rank, other.extent, other.stride) {}

  explicit operator bool() const { return rank >= 0; }
};

using Input = Array<const void>;
using Output = Array<void>;

/// A number that the host knows, or an array that is read when the kernels run.
struct Factor {
  std::optional<double> number;
  Input array;

  Factor() = default;
  Factor(double value) : number(value) {}
  template <class Values>
  requires std::is_convertible_v<Values, Input> Factor(const Values& values) : array(values) {}

  explicit operator bool() const { return number || array; }
};

}  // namespace kloss
