// Moving the host's vector registers to and from memory of each storage type.
#pragma once

#include "lanes/vector.hpp"

namespace kloss::detail {

/// Four independent registers hide the latency of an exponential's chain of multiply-adds.
using HostLanes = Pack<Floats, 4>;

inline constexpr int cache_line_bytes = 64;

template <class T>
KLOSS_INLINE Floats widen(Halves halves) {
  if constexpr (std::is_same_v<T, bfloat16>) {
#if defined(KLOSS_AVX512)
    return bit_cast<Floats>(bit_cast<Words>(_mm512_cvtepu16_epi32(bit_cast<__m256i>(halves)))
                            << 16);
#elif defined(__AVX2__)
    return bit_cast<Floats>(bit_cast<Words>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(halves)))
                            << 16);
#else
    return bit_cast<Floats>(__builtin_convertvector(halves, Words) << 16);
#endif
  } else {
#if defined(KLOSS_AVX512)
    return _mm512_cvtph_ps(bit_cast<__m256i>(halves));
#elif defined(__AVX2__) && defined(__F16C__)
    return _mm256_cvtph_ps(bit_cast<__m128i>(halves));
#elif defined(__aarch64__)
    using Native = __fp16 __attribute__((vector_size(2 * vector_width)));
    return __builtin_convertvector(bit_cast<Native>(halves), Floats);
#else
    Floats result{};
    for (int i = 0; i < vector_width; ++i) {
      result[i] = static_cast<float>(bit_cast<float16, std::uint16_t>(halves[i]));
    }
    return result;
#endif
  }
}

/// Rounds to nearest even.
template <class T>
KLOSS_INLINE Halves narrow(Floats x) {
  if constexpr (std::is_same_v<T, bfloat16>) {
    const auto bits = bit_cast<Words>(x);
    // NOLINTNEXTLINE(misc-redundant-expression): rounding could carry a NaN over into a number
    const Words rounded = x == x ? bits + 0x7fff + ((bits >> 16) & 1) : bits | 0x400000;
    return __builtin_convertvector(rounded >> 16, Halves);
  } else {
#if defined(KLOSS_AVX512)
    return bit_cast<Halves>(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__) && defined(__F16C__)
    return bit_cast<Halves>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
    using Native = __fp16 __attribute__((vector_size(2 * vector_width)));
    return bit_cast<Halves>(__builtin_convertvector(x, Native));
#else
    Halves result{};
    for (int i = 0; i < vector_width; ++i) result[i] = float16(x[i]).bits;
    return result;
#endif
  }
}

template <class T>
KLOSS_INLINE HostLanes load_lanes(const char* source) {
  return HostLanes::of([&](int i) KLOSS_LAMBDA_INLINE {
    const char* part = source + sizeof(T) * vector_width * i;
    if constexpr (sizeof(T) == 4) {
      return load_register<Floats>(part);
    } else {
      return widen<T>(load_register<Halves>(part));
    }
  });
}

template <class T>
KLOSS_INLINE void store_lanes(char* target, const HostLanes& values) {
  KLOSS_UNROLL
  for (int i = 0; i < HostLanes::parts; ++i) {
    char* part = target + sizeof(T) * vector_width * i;
    if constexpr (sizeof(T) == 4) {
      const Floats floats = values.part[i];
      std::memcpy(part, &floats, sizeof floats);
    } else {
      const Halves halves = narrow<T>(values.part[i]);
      std::memcpy(part, &halves, sizeof halves);
    }
  }
}

/// While it lives, subnormal results are 0. An x86 core takes a hundred cycles to make one, and the
/// exponential of every very unlikely column would be one.
class FlushSubnormals {
#ifdef __SSE2__
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace kloss::detail
