// Statistics as they are stored, and sent between teams and ranks: one 32-bit word for each field
// that the objective uses.
#pragma once

#include "kloss/arguments.hpp"
#include "terms/statistics.hpp"

namespace kloss::detail {

KLOSS_INLINE int word_count(const LossSpec& spec, Fields fields) {
  int count = 0;
  for_each_field(spec, fields, [&](auto) { ++count; });
  return count;
}

/// No field is encoded as this, so it can mark a word that is yet to be written.
inline constexpr std::uint32_t blank_word = 0xffffffffU;

template <class Word>
KLOSS_INLINE void encode(const LossSpec& spec, Fields fields, const Statistics<float>& statistics,
                         Word* words) {
  for_each_field(
      spec, fields,
      [&](auto, const auto& field) KLOSS_LAMBDA_INLINE {
        // `blank_word` is a NaN's bits. Such a field is stored as `blank_word - 1`, another NaN.
        *words++ = Least{}(bit_cast<std::uint32_t>(field), blank_word - 1);
      },
      statistics);
}

/// Returns whether every word had been written.
template <class Word>
KLOSS_INLINE bool decode(const LossSpec& spec, Fields fields, const Word* words,
                         Statistics<float>& statistics) {
  for_each_field(
      spec, fields,
      [&](auto, auto& field) KLOSS_LAMBDA_INLINE {
        const std::uint32_t word = *words++;
        field = bit_cast<std::remove_reference_t<decltype(field)>>(word);
      },
      statistics);
  // Test the words only after all are loaded. A test between two loads makes the second wait for
  // the first, which costs a single-read KL 6%.
  bool complete = true;
  for_each_field(
      spec, fields,
      [&](auto, const auto& field)
          KLOSS_LAMBDA_INLINE { complete &= bit_cast<std::uint32_t>(field) != blank_word; },
      statistics);
  return complete;
}

/// A whole row's statistics, as `forward` saves them. `Statistics` may have more fields than fit
/// here, so long as no single objective uses more.
struct PackedStatistics {
  std::uint32_t words[saved_width];

  KLOSS_INLINE Statistics<float> load(const LossSpec& spec) const {
    Statistics<float> statistics;
    decode(spec, Fields::all, words, statistics);
    return statistics;
  }

  KLOSS_INLINE void store(const LossSpec& spec, const Statistics<float>& statistics) {
    encode(spec, Fields::all, statistics, words);
  }

  // `load` and `store` between kernels that run at the same time. The words must start blank.

  KLOSS_INLINE Statistics<float> await(const LossSpec& spec) const {
    Statistics<float> statistics;
    while (!decode<const volatile std::uint32_t>(spec, Fields::all, words, statistics)) {
    }
    return statistics;
  }

  KLOSS_INLINE void post(const LossSpec& spec, const Statistics<float>& statistics) {
    encode<volatile std::uint32_t>(spec, Fields::all, statistics, words);
  }
};

}  // namespace kloss::detail
