// Arithmetic on one float, by each back end's fastest instruction.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "kloss/half.hpp"

// The host's vector types cannot appear in code that is also compiled for a device.
#ifdef KLOSS_HOST_VECTORS
#define KLOSS_INLINE inline __attribute__((always_inline))
#else
#define KLOSS_INLINE KLOSS_HOST_DEVICE inline __attribute__((always_inline))
#endif
#define KLOSS_LAMBDA_INLINE __attribute__((always_inline))

// Marks a template whose callback may be a host-only function, which nvcc would warn about.
#if defined(__NVCC__) && !defined(KLOSS_HOST_VECTORS)
#define KLOSS_CALLS_EITHER_SIDE _Pragma("nv_exec_check_disable")
#else
#define KLOSS_CALLS_EITHER_SIDE
#endif

#if defined(__CUDA_ARCH__)
#define KLOSS_UNROLL _Pragma("unroll")
#define KLOSS_UNROLL_BY_TEMPLATE_ARGUMENT _Pragma("unroll kUnroll")
#define KLOSS_DO_NOT_UNROLL _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define KLOSS_UNROLL
#define KLOSS_UNROLL_BY_TEMPLATE_ARGUMENT
#define KLOSS_DO_NOT_UNROLL
#else
#define KLOSS_UNROLL _Pragma("GCC unroll 16")
#define KLOSS_UNROLL_BY_TEMPLATE_ARGUMENT
#define KLOSS_DO_NOT_UNROLL
#endif

namespace kloss::detail {

inline constexpr float infinity = __builtin_huge_valf();
inline constexpr float not_a_number = __builtin_nanf("");
inline constexpr double ln2 = 0.693147180559945309417;

/// Follows a switch that has a case for every enumerator, which the build enforces.
[[noreturn]] KLOSS_INLINE void unreachable() {
#ifdef __CUDA_ARCH__
  __builtin_unreachable();
#else
  __builtin_trap();
#endif
}

/// In a branch that is seldom taken, this stops the compiler from turning it into selects that
/// every thread runs.
KLOSS_INLINE void keep_branch() { asm volatile(""); }

/// The index of the lowest set bit. `bits` must not be 0.
KLOSS_INLINE int lowest_bit(std::uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __ffs(static_cast<int>(bits)) - 1;
#else
  return __builtin_ctz(bits);
#endif
}

/// Functions of `Part`, which is a float or a vector register of floats.
template <class Part>
struct Math;

template <>
struct Math<float> {
  static constexpr int width = 1;

  static KLOSS_INLINE float fill(float x) { return x; }
  static KLOSS_INLINE float load(const float* source) { return *source; }
  static KLOSS_INLINE float lane_numbers() { return 0; }
  static KLOSS_INLINE float greatest(float x) { return x; }
  static KLOSS_INLINE float magnitude(float x) { return fabsf(x); }
  static KLOSS_INLINE float with_sign_of(float x, float sign) { return copysignf(x, sign); }

  /// Lane i comes from `yes` if bit i is set.
  static KLOSS_INLINE float if_set(std::uint32_t bits, float yes, float no) {
    return (bits & 1) != 0 ? yes : no;
  }

  /// May flush a subnormal result to 0.
  static KLOSS_INLINE float exp2(float x) {
#ifdef __CUDA_ARCH__
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return std::exp2(x);
#endif
  }

  static KLOSS_INLINE float log2(float x) {
#ifdef __CUDA_ARCH__
    return __log2f(x);
#else
    return std::log2(x);
#endif
  }

  /// For positive, normal, finite x only.
  static KLOSS_INLINE float log2_normal(float x) {
#ifdef __CUDA_ARCH__
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return std::log2(x);
#endif
  }

  /// For x whose reciprocal is normal.
  static KLOSS_INLINE float reciprocal(float x) {
#ifdef __CUDA_ARCH__
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return 1 / x;
#endif
  }

  /// NaN becomes `bound`.
  static KLOSS_INLINE float at_least(float x, float bound) {
#ifdef __CUDA_ARCH__
    return fmaxf(x, bound);
#else
    return x > bound ? x : bound;
#endif
  }

  /// NaN stays NaN.
  static KLOSS_INLINE float at_most(float x, float bound) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
    return x;
#else
    return bound < x ? bound : x;
#endif
  }
};

/// The ways in which two partial results combine.
struct Plus {
  template <class T>
  KLOSS_INLINE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Least {
  template <class T>
  KLOSS_INLINE T operator()(T a, T b) const {
    return b < a ? b : a;
  }
};

struct Greatest {
  template <class T>
  KLOSS_INLINE T operator()(T a, T b) const {
    return b > a ? b : a;
  }
};

}  // namespace kloss::detail
