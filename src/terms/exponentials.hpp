// A row's gradient in a form that can be stored before its normaliser is known.
//
// With a reference logit r, the stored exponential of a column is exp(u - u(r)) / 2^headroom, times
// its cap's slope. bfloat16 has float32's range, so that is the gradient up to one factor per row,
// rounded once, in every column but the label's. Smoothing and the entropy's gradient add to all
// columns, and so take one more pass.
#pragma once

#include "terms/row.hpp"

namespace kloss::detail {

/// r is one of the row's logits, so the maximum is never below it. Dividing by 2^17 leaves more of
/// float32's range for maxima above r.
inline constexpr float headroom_bits = 17;

/// log2 of the stored exponential at x.
KLOSS_INLINE float stored_bits(const LogitMap& map, float x, float reference) {
  const float below =
      MaxShift(map, Greatest{}(x, reference)).shifted(Least{}(x, reference)) * map.bits;
  return (x < reference ? below : -below) - headroom_bits;
}

/// From exponentials relative to `maximum` to stored ones.
class ExponentialStore {
 public:
  KLOSS_INLINE ExponentialStore(const LossSpec& spec, float maximum, float reference)
      : spec_(spec), factor_(Math<float>::exp2(stored_bits(spec.student, maximum, reference))) {}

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
                         const Statistics<float>& row, float reference)
      : spec_(spec),
        gradient_(gradient),
        top_bits_(stored_bits(spec.student, row.student_max, reference)),
        to_shifted_(Math<float>::exp2(-top_bits_)),
        only_maximum_above_(row.student_sum < 1.5F ? 0.75F : infinity) {}

  /// The gradient is this times the stored exponentials.
  KLOSS_INLINE float factor() const { return gradient_.exp_factor() * to_shifted_; }

  /// Whether the exponentials, their sums in a GEMM, and `factor` times a hidden state all stay in
  /// float32's range, and lose no gradient element above 1e-30. The maximum may be 51 above r.
  KLOSS_INLINE bool in_range(float factor) const {
    const bool usable =
        gradient_.exp_factor() == 0 || (fabsf(factor) > 0x1p-90F && fabsf(factor) < 0x1p40F);
    return usable && !gradient_.needs_logits() && top_bits_ > -24 && top_bits_ < 56;
  }
  static KLOSS_INLINE bool is_storable(float value) { return fabsf(value) < 0x1p60F; }

  /// The whole gradient of a chunk of stored exponentials, without a cap. They are rounded, which
  /// matters in the two columns where terms cancel. The label's column is computed from its logit
  /// afterwards. A column with most of the probability is the maximum, so its exponential is 1.
  template <class Lanes>
  KLOSS_INLINE Lanes gradient(const Chunk<Lanes>& stored) const {
    const Lanes rounded = stored.student * to_shifted_;
    const Lanes exp = if_less(only_maximum_above_, rounded, Lanes(1), rounded);
    const Lanes shifted = spec_.entropy ? log2(exp) * (1 / spec_.student.bits) : 0;
    return gradient_.at(stored, Shifted<Lanes>{shifted, 1, exp, exp, 0});
  }

 private:
  const LossSpec& spec_;
  const RowGradient& gradient_;
  float top_bits_;
  float to_shifted_;
  float only_maximum_above_;
};

}  // namespace kloss::detail
