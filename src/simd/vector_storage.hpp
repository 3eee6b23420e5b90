// Moving the host's vector registers to and from memory of each storage type.
#pragma once

#include "simd/vector.hpp"

namespace kloss::detail {

/// Four independent registers hide the latency of an exponential's chain of multiply-adds.
using HostLanes = Pack<Floats, 4>;

inline constexpr int cache_line_bytes = 64;

template <class T>
KLOSS_INLINE Floats widen(Halves halves) {
  if constexpr (std::is_same_v<T, bfloat16>) {
#if defined(KLOSS_AVX512)
    // One shuffle, where widening and shifting would be two instructions.
    const Words places = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
    return bit_cast<Floats>(_mm512_maskz_permutexvar_epi16(
        0xaaaaaaaa, bit_cast<__m512i>(places), _mm512_castsi256_si512(bit_cast<__m256i>(halves))));
#elif defined(__AVX2__)
    // One shuffle here too. An index of -1 gives a zero byte.
    const __m256i places =
        _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7, -1, -1, 8, 9, -1,
                         -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
    return bit_cast<Floats>(
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bit_cast<__m128i>(halves)), places));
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

/// Leaves the nearest bfloat16, ties to even, in each word's upper half. A NaN must be quiet. It is
/// not rounded, since a carry could turn it into a number.
KLOSS_INLINE Words round_to_bfloat16(Floats x) {
  const auto bits = bit_cast<Words>(x);
#ifdef KLOSS_AVX512
  const Words half = (bits & 0x10000) != 0 ? Words{} + 0x8000 : Words{} + 0x7fff;
  return x == x ? bits + half : bits;  // NOLINT(misc-redundant-expression)
#else
  // NOLINTNEXTLINE(misc-redundant-expression)
  return (bits + 0x7fff + ((bits >> 16) & 1)) | bit_cast<Words>(x != x);
#endif
}

#ifdef __AVX2__
/// The upper halves of `first`'s words, followed by those of `second`'s.
KLOSS_INLINE Words upper_halves(Words first, Words second) {
#ifdef KLOSS_AVX512
  const Words odd = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x40004 + 0x30001;
  return bit_cast<Words>(_mm512_permutex2var_epi16(bit_cast<__m512i>(first), bit_cast<__m512i>(odd),
                                                   bit_cast<__m512i>(second)));
#else
  const __m256i mixed =
      _mm256_packus_epi32(bit_cast<__m256i>(first >> 16), bit_cast<__m256i>(second >> 16));
  return bit_cast<Words>(_mm256_permute4x64_epi64(mixed, 0xd8));
#endif
}

/// `first` and then `second`, as bfloat16. A subnormal may become 0.
KLOSS_INLINE Words narrow_pair(Floats first, Floats second) {
#ifdef KLOSS_AVX512
  // This test costs less than another copy of the kernels. An intrinsic would need that copy.
  if (__builtin_cpu_supports("avx512bf16")) {
    Words both;
    asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
    return both;
  }
#endif
  return upper_halves(round_to_bfloat16(first), round_to_bfloat16(second));
}
#endif

/// Rounds to nearest even.
template <class T>
KLOSS_INLINE Halves narrow(Floats x) {
  if constexpr (std::is_same_v<T, bfloat16>) {
    return __builtin_convertvector(round_to_bfloat16(x) >> 16, Halves);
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
#ifdef __AVX2__
  // Two registers narrow at once far faster than one.
  if constexpr (std::is_same_v<T, bfloat16>) {
    KLOSS_UNROLL
    for (int i = 0; i < HostLanes::parts; i += 2) {
      const Words both = narrow_pair(values.part[i], values.part[i + 1]);
      std::memcpy(target + sizeof(T) * vector_width * i, &both, sizeof both);
    }
    return;
  }
#endif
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

/// While this lives, subnormal results are flushed to 0. An x86 core takes about 100 cycles for a
/// subnormal, and every very unlikely column's exponential would be one.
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
