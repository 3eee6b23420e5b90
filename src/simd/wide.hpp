// Moving a thread's adjacent columns between memory and registers in 16-byte accesses.
#pragma once

#include <cstdint>

#include "simd/pack.hpp"
#include "simd/storage.hpp"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
#define KLOSS_PACKED_HALVES 1
#endif

namespace kloss::detail {

inline constexpr int wide_bytes = 16;
inline constexpr int device_line_bytes = 128;

/// `kWidth` elements as they lie in memory, kept as words so that they stay packed in registers.
template <class T, int kWidth>
struct __attribute__((may_alias, aligned(sizeof(T) * kWidth < wide_bytes ? 8 : wide_bytes)))
Stored {
  static constexpr int words = sizeof(T) * kWidth / 4;
  std::uint32_t word[words];
};

KLOSS_INLINE bool is_wide_aligned(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % wide_bytes == 0;
}

/// The lower or the upper 16-bit element of a word.
template <class T>
KLOSS_INLINE float widen(std::uint32_t word, bool upper) {
  if constexpr (std::is_same_v<T, bfloat16>) {
    return bit_cast<float>(upper ? word & 0xffff0000U : word << 16);
  } else {
    const auto bits = static_cast<std::uint16_t>(upper ? word >> 16 : word);
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    return static_cast<float>(bit_cast<float16>(bits));
#endif
  }
}

template <class T>
KLOSS_INLINE std::uint32_t narrow(float lower, float upper) {
#ifdef KLOSS_PACKED_HALVES
  std::uint32_t word;
  if constexpr (std::is_same_v<T, bfloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(upper), "f"(lower));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(upper), "f"(lower));
  }
  return word;
#else
  return std::uint32_t{T(lower).bits} | (std::uint32_t{T(upper).bits} << 16);
#endif
}

template <class T>
KLOSS_INLINE float widen(T value) {
  if constexpr (sizeof(T) == 4) {
    return value;
  } else {
    return widen<T>(value.bits, false);
  }
}

KLOSS_INLINE float element(const Matrix& matrix, std::int64_t row, std::int64_t column) {
  return with_storage(matrix.type, [&]<class T>(T) KLOSS_LAMBDA_INLINE {
    return widen(*reinterpret_cast<const T*>(matrix.at(row, column)));
  });
}

template <class T>
KLOSS_INLINE T narrow(float value) {
  if constexpr (sizeof(T) == 4) {
    return value;
  } else {
    return bit_cast<T>(static_cast<std::uint16_t>(narrow<T>(value, 0)));
  }
}

template <class T, int kWidth>
KLOSS_INLINE Pack<float, kWidth> unpack(const Stored<T, kWidth>& stored) {
  return Pack<float, kWidth>::of([&](int i) {
    if constexpr (sizeof(T) == 4) {
      return bit_cast<float>(stored.word[i]);
    } else {
      return widen<T>(stored.word[i / 2], i % 2 == 1);
    }
  });
}

template <class T, int kWidth>
KLOSS_INLINE Stored<T, kWidth> pack(const Pack<float, kWidth>& values) {
  Stored<T, kWidth> stored;
  KLOSS_UNROLL
  for (int i = 0; i < Stored<T, kWidth>::words; ++i) {
    if constexpr (sizeof(T) == 4) {
      stored.word[i] = bit_cast<std::uint32_t>(values.part[i]);
    } else {
      stored.word[i] = narrow<T>(values.part[2 * i], values.part[2 * i + 1]);
    }
  }
  return stored;
}

template <class T, int kWidth>
KLOSS_INLINE Stored<T, kWidth> load_wide(const void* source) {
#ifdef __CUDA_ARCH__
  if constexpr (Stored<T, kWidth>::words == 4) {
    // Copied as a struct, the words would be loaded one by one.
    const uint4 words = *static_cast<const uint4*>(source);
    return {{words.x, words.y, words.z, words.w}};
  }
#endif
  return *static_cast<const Stored<T, kWidth>*>(source);
}

/// Loads the runs of a row that start at the columns `first`, `first + step` and so on, with -inf
/// outside [0, end). `step` is a multiple of `kWidth`.
template <class T, int kWidth, int kCount>
KLOSS_INLINE void load_columns(const void* row, int first, int step, int end,
                               Stored<T, kWidth> (&runs)[kCount]) {
  const T* const source = static_cast<const T*>(row) + first;
  const bool aligned = reinterpret_cast<std::uintptr_t>(source) % alignof(Stored<T, kWidth>) == 0;
  const auto is_whole = [&](int i) KLOSS_LAMBDA_INLINE {
    return aligned && first + i * step >= 0 && first + i * step + kWidth <= end;
  };
  if (is_whole(0) && is_whole(kCount - 1)) {
    KLOSS_UNROLL
    for (int i = 0; i < kCount; ++i) runs[i] = load_wide<T, kWidth>(source + i * step);
    return;
  }
  KLOSS_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (is_whole(i)) {
      runs[i] = load_wide<T, kWidth>(source + i * step);
      continue;
    }
    runs[i] = pack<T>(Pack<float, kWidth>::of([&](int lane) KLOSS_LAMBDA_INLINE {
      const int column = first + i * step + lane;
      return column >= 0 && column < end ? widen(source[i * step + lane]) : -infinity;
    }));
  }
}

/// Stores 16 bytes that will be read again.
template <class T, int kWidth>
KLOSS_INLINE void keep_wide(void* target, const Stored<T, kWidth>& stored) {
  *static_cast<Stored<T, kWidth>*>(target) = stored;
}

/// A streaming store, for values that will not be read again soon.
template <class T, int kWidth>
KLOSS_INLINE void store_wide(void* target, const Stored<T, kWidth>& stored) {
#ifdef __CUDA_ARCH__
  const auto& word = stored.word;
  if constexpr (Stored<T, kWidth>::words == 4) {
    __stcs(static_cast<uint4*>(target), make_uint4(word[0], word[1], word[2], word[3]));
    return;
  } else if constexpr (Stored<T, kWidth>::words == 2) {
    __stcs(static_cast<uint2*>(target), make_uint2(word[0], word[1]));
    return;
  }
#endif
  *static_cast<Stored<T, kWidth>*>(target) = stored;
}

/// The elementwise maximum, without unpacking if the hardware allows. A NaN in `next` is ignored.
template <class T, int kWidth>
KLOSS_INLINE Stored<T, kWidth> greater(const Stored<T, kWidth>& next, Stored<T, kWidth> best) {
#ifdef KLOSS_PACKED_HALVES
  if constexpr (sizeof(T) == 2) {
    KLOSS_UNROLL
    for (int i = 0; i < Stored<T, kWidth>::words; ++i) {
      if constexpr (std::is_same_v<T, bfloat16>) {
        asm("max.bf16x2 %0, %0, %1;" : "+r"(best.word[i]) : "r"(next.word[i]));
      } else {
        asm("max.f16x2 %0, %0, %1;" : "+r"(best.word[i]) : "r"(next.word[i]));
      }
    }
    return best;
  }
#endif
  return pack<T>(at_least(unpack(next), unpack(best)));
}

}  // namespace kloss::detail
