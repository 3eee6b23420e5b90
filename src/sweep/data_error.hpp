// Mistakes that only kernels can see, because they lie in what the caller's arrays hold.
#pragma once

#include "lanes/scalar.hpp"

namespace kloss::detail {

struct DataError {
  enum Cause : char {
    of_label,
    of_student_temperature,
    of_teacher_temperature,
    of_mask,
    of_id,
    of_repeated_id,
    of_teacher_mass,
    of_mixed_rows,
    // Two ranks' calls differ. These are in the order of Digests::words.
    of_other_options,
    of_other_labels,
    of_other_ids,
    of_other_factors
  };

  bool found;
  Cause cause;
  float value;  ///< the temperature, the mask or the mass
  int row;
  int rank = -1;       ///< the one at fault, if the ranks have different rows or calls
  std::int64_t index;  ///< the label or the id
  std::int64_t vocab_size;

  /// Puts this where the host looks, unless an earlier error is still there. The host does not
  /// wait for the device, so `found` is written last.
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

/// Checksums of what must be the same on all ranks of a sharded call. Each is a sum, so its terms
/// may come in any order.
struct Digests {
  enum Part { options, labels, ids, factors, part_count };

  std::uint32_t words[part_count];

  /// Adds a value that is known by its place, such as its row.
  template <class Value>
  KLOSS_INLINE void add(Part part, std::int64_t place, Value value) {
    words[part] +=
        mixed(mixed(static_cast<std::uint32_t>(place) + 1) + bit_cast<std::uint32_t>(value));
  }

  KLOSS_INLINE void join(const Digests& other) {
    KLOSS_UNROLL
    for (int part = 0; part < part_count; ++part) words[part] += other.words[part];
  }

  /// A one-to-one scrambling, in which each bit of the input affects all of the output.
  static KLOSS_INLINE std::uint32_t mixed(std::uint32_t word) {
    constexpr std::uint32_t golden_ratio = 0x9e3779b1;
    word = (word ^ word >> 16) * golden_ratio;
    word = (word ^ word >> 15) * golden_ratio;
    return word ^ word >> 16;
  }
};

/// What a rank tells the others about its call, at the head of each message.
struct CallSummary {
  DataError error;  ///< that of its first row which has one
  Digests digests;
};

}  // namespace kloss::detail
