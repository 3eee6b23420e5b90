// The host's vector registers: AVX-512, AVX2, or 128 bits (NEON, SSE), by the build's target.
#pragma once

#include <cstdint>
#include <cstring>

#include "simd/pack.hpp"
#include "simd/storage.hpp"

#ifdef __SSE2__
// g++ 12 warns about the undefined registers in its own AVX-512 header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

namespace kloss::detail {

#if defined(__AVX512BW__) && defined(__AVX512DQ__)
#define KLOSS_AVX512 1
inline constexpr int vector_width = 16;
inline constexpr const char* vector_name = "AVX-512";
#elif defined(__AVX2__)
inline constexpr int vector_width = 8;
inline constexpr const char* vector_name = "AVX2";
#elif defined(__ARM_NEON)
inline constexpr int vector_width = 4;
inline constexpr const char* vector_name = "NEON";
#else
inline constexpr int vector_width = 4;
inline constexpr const char* vector_name = "128-bit vectors";
#endif

using Floats = float __attribute__((vector_size(4 * vector_width)));
using Words = std::uint32_t __attribute__((vector_size(4 * vector_width)));
using Integers = std::int32_t __attribute__((vector_size(4 * vector_width)));
using Halves = std::uint16_t __attribute__((vector_size(2 * vector_width)));

template <class Register>
KLOSS_INLINE Register load_register(const void* source) {
  Register result;
  std::memcpy(&result, source, sizeof result);
  return result;
}

template <>
struct Math<Floats> {
  static constexpr int width = vector_width;

  static KLOSS_INLINE Floats fill(float x) { return x - Floats{}; }
  static KLOSS_INLINE Floats load(const float* source) { return load_register<Floats>(source); }

  static KLOSS_INLINE Floats lane_numbers() {
    static constexpr float numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load(numbers);
  }

  static KLOSS_INLINE float sum(Floats x) { return across<width>(x, Plus{}); }
  static KLOSS_INLINE float greatest(Floats x) { return across<width>(x, Greatest{}); }

  static KLOSS_INLINE Floats magnitude(Floats x) {
    return bit_cast<Floats>(bit_cast<Words>(x) & 0x7fffffffU);
  }

  /// For x that is not negative.
  static KLOSS_INLINE Floats with_sign_of(Floats x, Floats sign) {
    return bit_cast<Floats>(bit_cast<Words>(x) | (bit_cast<Words>(sign) & 0x80000000U));
  }

  static KLOSS_INLINE Floats if_set(std::uint32_t bits, Floats yes, Floats no) {
    const Words lane_bits = 1U << __builtin_convertvector(lane_numbers(), Words);
    return (lane_bits & bits) != 0 ? yes : no;
  }

  static KLOSS_INLINE Floats at_least(Floats x, Floats bound) {
#if defined(KLOSS_AVX512)
    return _mm512_max_ps(x, bound);
#elif defined(__AVX2__)
    return _mm256_max_ps(x, bound);
#else
    return x > bound ? x : bound;
#endif
  }

  static KLOSS_INLINE Floats at_most(Floats x, Floats bound) {
#if defined(KLOSS_AVX512)
    return _mm512_min_ps(bound, x);
#elif defined(__AVX2__)
    return _mm256_min_ps(bound, x);
#else
    return bound < x ? bound : x;
#endif
  }

  static KLOSS_INLINE Floats reciprocal(Floats x) { return 1 / x; }

  /// For x below 128.
  static KLOSS_INLINE Floats exp2(Floats x) {
#ifdef KLOSS_AVX512
    const Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    return _mm512_scalef_ps(exp2_of_fraction(fraction), x - fraction);
#else
    // Adding `rounder` leaves round(x) + 127, a biased exponent, in the lowest bits. For x = -127
    // that exponent is 0, and so is the result.
    constexpr float rounder = 0x1.8p23F + 127;
    x = at_least(fill(-127), x);
    const Floats rounded = x + rounder;
    return exp2_of_fraction(x - (rounded - rounder)) *
           bit_cast<Floats>(bit_cast<Words>(rounded) << 23);
#endif
  }

  static KLOSS_INLINE Floats log2_normal(Floats x) {
    constexpr std::uint32_t root_of_half = 0x3f3504f3;
    const Integers exponent = bit_cast<Integers>(bit_cast<Words>(x) - root_of_half) >> 23;
    const Floats f = bit_cast<Floats>(bit_cast<Words>(x) - (bit_cast<Words>(exponent) << 23)) - 1;
    // The minimax polynomial for log2(1 + f) / f, with 1 + f in [sqrt(1/2), sqrt(2)]: error 5e-8.
    Floats series = f * -0.145744517F + 0.236890465F;
    series = ((series * f - 0.250069052F) * f + 0.286707431F) * f - 0.360087216F;
    series = ((series * f + 0.480939448F) * f - 0.721357167F) * f + 1.44269478F;
    return series * f + __builtin_convertvector(exponent, Floats);
  }

  static KLOSS_INLINE Floats log2(Floats x) {
    const auto subnormal = x < FLT_MIN;
    const Floats result =
        log2_normal(subnormal ? x * 0x1p24F : x) - (subnormal ? fill(24) : fill(0));
    const Floats special = x == 0 ? fill(-infinity) : fill(not_a_number);
    return x > 0 ? (x < infinity ? result : x) : special;
  }

 private:
  /// The minimax polynomial on [-1/2, 1/2] that is exact at 0: relative error 9e-8.
  static KLOSS_INLINE Floats exp2_of_fraction(Floats f) {
    const Floats series = (f * 0.00132647273F + 0.00967151299F) * f + 0.0555073358F;
    return ((series * f + 0.240222424F) * f + 0.693147004F) * f + 1;
  }

  /// Reduces the lanes by joining the lower half with the upper half, repeatedly.
  template <int kWidth, class Register, class Join>
  static KLOSS_INLINE float across(Register x, Join join) {
    if constexpr (kWidth == 2) {
      return join(x[0], x[1]);
    } else {
      // NOLINTNEXTLINE(modernize-use-using): g++ drops a dependent attribute from an alias
      typedef float Half __attribute__((vector_size(2 * kWidth)));
      Half halves[2];
      std::memcpy(halves, &x, sizeof x);
      return across<kWidth / 2>(join(halves[0], halves[1]), join);
    }
  }
};

}  // namespace kloss::detail
