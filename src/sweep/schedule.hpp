#pragma once

#include <cstdint>
#include <string>

#include "sweep/block.hpp"

namespace kloss::detail {

/// One pass of a schedule over a block.
struct Pass {
  enum Kind {
    softmax,      ///< encodes each slice's first round in `words`, as [slice][row][word]
    mixture,      ///< the same for the second round, given the first in `rows`
    gradient,     ///< writes the gradient, given `rows`
    single_read,  ///< writes `rows` and the gradient; `words` is its mailbox, and blank
  };

  Kind kind;
  RowStatistics* rows;
  std::uint32_t* words;

  KLOSS_INLINE Fields round() const { return kind == mixture ? Fields::mixture : Fields::softmax; }
};

/// How threads cover a matrix of logits.
class SweepSchedule {
 public:
  virtual ~SweepSchedule() = default;

  virtual std::string description() const = 0;

  /// Into how many slices each row is cut.
  virtual int slices(const Block& block) const = 0;

  virtual bool can_read_once(const Block& block) const = 0;

  /// How many of Pass::words a single read uses.
  virtual std::int64_t mailbox_words(const Block& block) const = 0;

  virtual void run(const Block& block, const Pass& pass) const = 0;

  /// The size of Pass::words that suffices for any pass.
  std::int64_t word_capacity(const Block& block) const {
    return 1 + block.rows * slices(block) * word_count(block.plan, Fields::all);
  }
};

}  // namespace kloss::detail
