#pragma once

#include <cstdint>
#include <string>

#include "sweep/block.hpp"

namespace kloss::detail {

/// One pass of a schedule over a block.
struct Pass {
  enum Kind {
    first_round,   ///< encodes each slice's first round in `words`, as [slice][row][word]
    second_round,  ///< the same for the second round, given the first in `rows`
    gradient,      ///< writes the gradient, given `rows`
    single_read,   ///< writes `rows`, chosen logits and the gradient; `words` is a blank mailbox
  };

  Kind kind;
  PackedStatistics* rows;
  std::uint32_t* words;

  KLOSS_INLINE Fields round() const {
    return kind == second_round ? Fields::second_round : Fields::first_round;
  }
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

  /// For the portable schedule's tests. The order of a team's joins follows its size, which cannot
  /// exceed the number of threads, so only the default of 1 gives the same bits with any number.
  virtual void set_host_team_size(int /*threads*/) {}

  /// The size of Pass::words that suffices for any pass.
  std::int64_t word_capacity(const Block& block) const {
    return 1 + block.rows * slices(block) * word_count(block.spec, Fields::all);
  }
};

}  // namespace kloss::detail
