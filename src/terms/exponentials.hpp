// A row's gradient in a form that can be stored before its normaliser is known.
//
// With a reference logit r, the stored exponential of a column is exp(u - u(r)) / 2^headroom, times
// its cap's slope. bfloat16 has float32's range, so that is the gradient up to one factor per row,
// rounded once, in every column but the label's. Smoothing and the entropy's gradient add to all
// columns, and so take one more pass.
#pragma once

#include "terms/row.hpp"

namespace kloss::detail {

/// r does not exceed the logit that it was computed from, so a row's maximum is at least r.
/// Dividing by 2^17 leaves more of float32's range for maxima above r.
inline constexpr float headroom_bits = 17;

/// (u(x) - u(other)) / ln 2.
KLOSS_INLINE float bits_above(const LogitMap& map, float x, float other) {
  const float below = MaxShift(map, Greatest{}(x, other)).shifted(Least{}(x, other)) * map.bits;
  return x < other ? below : -below;
}

/// log2 of the stored exponential at x.
KLOSS_INLINE float stored_bits(const LogitMap& map, float x, float reference) {
  return bits_above(map, x, reference) - headroom_bits;
}

/// A row's stored maximum must lie below 2^this. It may then be 51 above r.
inline constexpr float most_stored_bits = 56;

// The portable producer cannot recompute a row that turns out to be out of range. So it multiplies
// such a row of a tile by a power of two that brings it into range. That rounds nothing, and
// neither does the power of two that later gives all of the row's tiles one scale.

/// Whether columns whose maximum has these `stored_bits` need no such power. A tail may lie far
/// below r, so it always gets one.
KLOSS_INLINE bool is_stored_as_it_is(const LossSpec& spec, float bits) {
  return bits < most_stored_bits && !spec.sums_tail;
}

/// log2 of what is stored at that maximum.
KLOSS_INLINE float ranged_bits(const LossSpec& spec, float bits) {
  if (is_stored_as_it_is(spec, bits)) return bits;
  return (fabsf(bits) < infinity ? bits - floorf(bits) : 0) - headroom_bits;
}

/// The scale of a whole row's stored exponentials: the logit `anchor` is stored as 2^bits.
struct StoredScale {
  float anchor;
  float bits;

  static KLOSS_INLINE StoredScale of(const LossSpec& spec, const Statistics<float>& row,
                                     float reference, bool is_ranged) {
    const float anchor = is_ranged && spec.sums_tail ? row.tail_max : row.student_max;
    const float bits = stored_bits(spec.student, anchor, reference);
    return {anchor, is_ranged ? ranged_bits(spec, bits) : bits};
  }

  /// log2 of what x is stored as.
  KLOSS_INLINE float bits_at(const LogitMap& map, float x) const {
    return bits + bits_above(map, x, anchor);
  }
};

/// From exponentials relative to a maximum to stored ones. That maximum is stored as 2^bits.
class ExponentialStore {
 public:
  KLOSS_INLINE ExponentialStore(const LossSpec& spec, float bits)
      : spec_(spec), factor_(Math<float>::exp2(bits)) {}

  template <class Lanes>
  KLOSS_INLINE Lanes of(const Shifted<Lanes>& shifted) const {
    const Lanes stored = shifted.exp * factor_;
    return spec_.student.curve == Curve::capped ? stored * shifted.slope : stored;
  }

 private:
  const LossSpec& spec_;
  float factor_;
};

/// From a whole row's stored exponentials to its gradient.
class StoredRow {
 public:
  KLOSS_INLINE StoredRow(const LossSpec& spec, const RowGradient& gradient,
                         const Statistics<float>& row, const StoredScale& scale)
      : spec_(spec),
        gradient_(gradient),
        top_bits_(scale.bits_at(spec.student, row.student_max)),
        to_shifted_(Math<float>::exp2(-top_bits_)),
        to_anchor_(Math<float>::exp2(-scale.bits)),
        only_maximum_above_(
            row.student_sum < 1.5F && spec.student.curve != Curve::capped ? 0.75F : infinity) {}

  /// The gradient is this times the stored exponentials.
  KLOSS_INLINE float factor() const { return gradient_.exp_factor() * to_shifted_; }

  /// Whether the exponentials, their sums in a GEMM, and `factor` times a hidden state all stay in
  /// float32's range, and lose no gradient element above 1e-30.
  KLOSS_INLINE bool in_range(float factor) const {
    const bool usable =
        gradient_.exp_factor() == 0 || (fabsf(factor) > 0x1p-90F && fabsf(factor) < 0x1p40F);
    return usable && !gradient_.has_far_tail() && top_bits_ > -24 && top_bits_ < most_stored_bits;
  }
  static KLOSS_INLINE bool is_storable(float value) { return fabsf(value) < 0x1p60F; }

  /// The whole gradient of a chunk of stored exponentials; with a cap, only of an objective that is
  /// a multiple of them. They are rounded, which matters in the two columns where terms cancel. The
  /// label's column is computed from its logit afterwards. A column with most of the probability is
  /// the maximum, so its exponential is 1.
  template <class Lanes>
  KLOSS_INLINE Lanes gradient(const Chunk<Lanes>& chunk) const {
    const Lanes rounded = chunk.student * to_shifted_;
    const Lanes exp = if_less(only_maximum_above_, rounded, Lanes(1), rounded);
    const Lanes shifted = spec_.entropy ? log2(exp) * (1 / spec_.student.bits) : 0;
    const auto tail_exp = [&]() KLOSS_LAMBDA_INLINE { return chunk.student * to_anchor_; };
    return gradient_.at(chunk, Shifted<Lanes>{shifted, 1, exp, exp, 0}, tail_exp);
  }

 private:
  const LossSpec& spec_;
  const RowGradient& gradient_;
  float top_bits_;
  float to_shifted_;
  float to_anchor_;
  float only_maximum_above_;
};

}  // namespace kloss::detail
