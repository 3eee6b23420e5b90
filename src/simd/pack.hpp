// Adjacent columns that one thread handles at once: a few floats on a device, a few vector
// registers on the host. The formulas are written on packs, so that an option costs one branch per
// pack and not one per column.
#pragma once

#include <type_traits>

#include "simd/scalar.hpp"

namespace kloss::detail {

/// A lane is one column. Each part starts `kStride` columns after the previous part, and `width` is
/// the number of columns that all parts span.
template <class PartType, int kParts, int kStride = Math<PartType>::width>
struct Pack {
  using Part = PartType;
  using Ops = Math<Part>;
  static constexpr int parts = kParts;
  static constexpr int width = kParts * kStride;

  /// A set of lanes: bit i stands for the column i after the first.
  using LaneSet = std::conditional_t<(width > 32), std::uint64_t, std::uint32_t>;

  Part part[kParts];

  Pack() = default;
  // Copied part by part, a pack stays in registers; copied whole, g++ sends it through memory.
  KLOSS_INLINE Pack(const Pack& other) { *this = other; }
  KLOSS_INLINE Pack& operator=(const Pack& other) {  // NOLINT(*-unhandled-self-assignment)
    KLOSS_UNROLL
    for (int i = 0; i < kParts; ++i) part[i] = other.part[i];
    return *this;
  }
  KLOSS_INLINE Pack(float value) {
    KLOSS_UNROLL
    for (int i = 0; i < kParts; ++i) part[i] = Ops::fill(value);
  }

  /// The pack whose part i is `make(i)`.
  template <class Make>
  static KLOSS_INLINE Pack of(Make make) {
    Pack result;
    KLOSS_UNROLL
    for (int i = 0; i < kParts; ++i) result.part[i] = make(i);
    return result;
  }

  static KLOSS_INLINE Pack load(const float* source) {
    return of([&](int i) KLOSS_LAMBDA_INLINE { return Ops::load(source + i * kStride); });
  }

  /// Each lane's column, counted from the first.
  static KLOSS_INLINE Pack lane_numbers() {
    return of([](int i) KLOSS_LAMBDA_INLINE {
      return Ops::lane_numbers() + static_cast<float>(i * kStride);
    });
  }

  /// This pack, with `fill` in `lanes`.
  KLOSS_INLINE Pack replaced(LaneSet lanes, float fill) const {
    static_assert(width <= 64);
    return of([&](int i) KLOSS_LAMBDA_INLINE {
      return Ops::if_set(static_cast<std::uint32_t>(lanes >> i * kStride), Ops::fill(fill),
                         part[i]);
    });
  }

// Defines a function of packs by its value for part i.
#define KLOSS_PARTWISE(signature, value)                                 \
  friend KLOSS_INLINE Pack signature {                                   \
    return of([&](int i) KLOSS_LAMBDA_INLINE -> Part { return value; }); \
  }
  // clang-format off
  KLOSS_PARTWISE(operator+(const Pack& a, const Pack& b), a.part[i] + b.part[i])
  KLOSS_PARTWISE(operator-(const Pack& a, const Pack& b), a.part[i] - b.part[i])
  KLOSS_PARTWISE(operator*(const Pack& a, const Pack& b), a.part[i] * b.part[i])
  KLOSS_PARTWISE(with_sign_of(const Pack& x, const Pack& sign), Ops::with_sign_of(x.part[i], sign.part[i]))
  KLOSS_PARTWISE(magnitude(const Pack& x), Ops::magnitude(x.part[i]))
  KLOSS_PARTWISE(exp2(const Pack& x), Ops::exp2(x.part[i]))
  KLOSS_PARTWISE(log2(const Pack& x), Ops::log2(x.part[i]))
  KLOSS_PARTWISE(log2_normal(const Pack& x), Ops::log2_normal(x.part[i]))
  KLOSS_PARTWISE(reciprocal(const Pack& x), Ops::reciprocal(x.part[i]))
  KLOSS_PARTWISE(at_least(const Pack& x, const Pack& bound), Ops::at_least(x.part[i], bound.part[i]))
  KLOSS_PARTWISE(at_most(const Pack& x, const Pack& bound), Ops::at_most(x.part[i], bound.part[i]))
  KLOSS_PARTWISE(if_less(const Pack& a, const Pack& b, const Pack& yes, const Pack& no),
                 a.part[i] < b.part[i] ? yes.part[i] : no.part[i])
  KLOSS_PARTWISE(if_equal(const Pack& a, const Pack& b, const Pack& yes, const Pack& no),
                 a.part[i] == b.part[i] ? yes.part[i] : no.part[i])
  // clang-format on
#undef KLOSS_PARTWISE

  /// `numerator` divided by each part. Up to `kShared` parts share one reciprocal, so `numerator`
  /// divided by their product must be a normal float.
  template <int kShared = 4>
  KLOSS_INLINE Pack divided_into(float numerator) const {
    if constexpr (kShared == 1 || kParts % 2 == 1) {
      return reciprocal(*this) * numerator;
    } else {
      const auto of_pairs = Pack<Part, kParts / 2>::of([&](int i) KLOSS_LAMBDA_INLINE {
                              return part[2 * i] * part[2 * i + 1];
                            }).template divided_into<kShared / 2>(numerator);
      return of([&](int i) KLOSS_LAMBDA_INLINE { return of_pairs.part[i / 2] * part[i ^ 1]; });
    }
  }

  /// Sums the parts pairwise. Small terms would be lost if added one by one to a large sum.
  template <int kFirst = 0, int kCount = kParts>
  KLOSS_INLINE Part fold() const {
    if constexpr (kCount == 1) {
      return part[kFirst];
    } else {
      return fold<kFirst, kCount / 2>() + fold<kFirst + kCount / 2, kCount - kCount / 2>();
    }
  }

  /// The largest lane of a pack that holds no NaN.
  KLOSS_INLINE float greatest() const {
    Part result = part[0];
    KLOSS_UNROLL
    for (int i = 1; i < kParts; ++i) result = Ops::at_least(part[i], result);
    return Ops::greatest(result);
  }
};

/// One column.
using Single = Pack<float, 1>;

}  // namespace kloss::detail
