// Two-byte storage types. Kokkos's own half_t and bhalf_t are `float` in a host-only build.
#pragma once

#include <cstdint>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define KLOSS_HOST_DEVICE __host__ __device__
#else
#define KLOSS_HOST_DEVICE
#endif

namespace kloss {
namespace detail {

template <class To, class From>
KLOSS_HOST_DEVICE inline To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

/// `bits >> shift`, rounded to nearest, ties to even.
KLOSS_HOST_DEVICE inline std::uint32_t round_off(std::uint32_t bits, int shift) {
  return (bits + ((1U << (shift - 1)) - 1) + ((bits >> shift) & 1)) >> shift;
}

}  // namespace detail

/// 8 exponent bits and 7 fraction bits. Conversion from float rounds to nearest even.
struct bfloat16 {
  std::uint16_t bits;

  bfloat16() = default;
  KLOSS_HOST_DEVICE explicit bfloat16(float value)
      : bits(value != value ? 0x7fc0
                            : static_cast<std::uint16_t>(
                                  detail::round_off(detail::bit_cast<std::uint32_t>(value), 16))) {}
  KLOSS_HOST_DEVICE explicit operator float() const {
    return detail::bit_cast<float>(std::uint32_t{bits} << 16);
  }
};

/// IEEE 754 binary16. Conversion from float rounds to nearest even.
struct float16 {
  std::uint16_t bits;

  float16() = default;
  KLOSS_HOST_DEVICE explicit float16(float value) {
    const auto whole = detail::bit_cast<std::uint32_t>(value);
    const auto magnitude = detail::bit_cast<float>(whole & 0x7fffffffU);
    std::uint32_t rounded = 0x7e00;
    if (magnitude < 0x1p-14F) {
      // Floats in [0.5, 1) are spaced as binary16's subnormals are, so the addition rounds.
      rounded = detail::bit_cast<std::uint32_t>(magnitude + 0.5F) & 0x7ffU;
    } else if (magnitude < 0x1p16F) {
      rounded = detail::round_off((whole & 0x7fffffffU) - (112U << 23), 13);
    } else if (value == value) {
      rounded = 0x7c00;
    }
    bits = static_cast<std::uint16_t>(((whole >> 16) & 0x8000U) | rounded);
  }
  KLOSS_HOST_DEVICE explicit operator float() const {
    const std::uint32_t rest = bits & 0x7fffU;
    const float magnitude =
        rest < 0x400
            ? static_cast<float>(rest) * 0x1p-24F
            : detail::bit_cast<float>((rest << 13) + ((rest < 0x7c00 ? 112U : 224U) << 23));
    return (bits & 0x8000U) != 0 ? -magnitude : magnitude;
  }
};

}  // namespace kloss
