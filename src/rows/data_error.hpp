// Mistakes that only kernels can see, because they lie in what the caller's arrays hold.
#pragma once

#include "simd/scalar.hpp"

namespace kloss::detail {

/// If class weights are summed, the largest must lie in [1 / this, this]. Their float32 products
/// with a shifted logit, and their sums over rows and columns, then stay in range.
inline constexpr float most_class_weight = 0x1p48F;

struct DataError {
  enum Cause : char {
    of_label,
    of_student_temperature,
    of_teacher_temperature,
    of_mask,
    of_class_weights,
    of_id,
    of_among,
    of_repeated_id,
    of_teacher_mass,
    of_mixed_rows,
    // Two shards' calls differ. These are in the order of Digests::Part.
    of_other_options,
    of_other_labels,
    of_other_ids,
    of_other_factors
  };

  bool found;
  Cause cause;
  float value;  ///< the temperature, mask, class weight or probability mass
  int row;
  int rank = -1;       ///< the rank at fault, if the ranks have different rows or calls
  std::int64_t index;  ///< the label or the id
  std::int64_t vocab_size;

  /// Becomes `other`, and returns true, if that is an error in a lower row.
  KLOSS_INLINE bool take_if_earlier(const DataError& other) {
    if (!other.found || (found && other.row >= row)) return false;
    *this = other;
    return true;
  }

  /// Copies this error to where the host looks, unless an earlier error is still there. The host
  /// does not wait for the device, so `found` is written last.
  KLOSS_INLINE void report_to(DataError* report) const {
    volatile bool& reported = report->found;
    if (!found || reported) return;
    DataError details = *this;
    details.found = false;
    *report = details;
#ifdef __CUDA_ARCH__
    __threadfence_system();
#endif
    reported = true;
  }
};

/// Checksums of what must be the same on all shards of a call. Each is a sum, so its terms may be
/// added in any order.
struct Digests {
  enum Part { options, labels, ids, factors, part_count };

  std::uint32_t words[part_count];

  /// `place`, such as the row, makes the checksum sensitive to values that have been swapped.
  template <class Value>
  KLOSS_INLINE void add(Part part, std::int64_t place, Value value) {
    words[part] +=
        mixed(mixed(static_cast<std::uint32_t>(place) + 1) + bit_cast<std::uint32_t>(value));
  }

  KLOSS_INLINE void join(const Digests& other) {
    KLOSS_UNROLL
    for (int part = 0; part < part_count; ++part) words[part] += other.words[part];
  }

  /// A one-to-one hash in which each bit of the input affects all of the output.
  static KLOSS_INLINE std::uint32_t mixed(std::uint32_t word) {
    constexpr std::uint32_t golden_ratio = 0x9e3779b1;
    word = (word ^ word >> 16) * golden_ratio;
    word = (word ^ word >> 15) * golden_ratio;
    return word ^ word >> 16;
  }
};

/// What a shard tells the others about its call, in the header of each message.
struct CallSummary {
  DataError error;  ///< of its lowest bad row
  Digests digests;
};

}  // namespace kloss::detail
