#pragma once

#include "sweep/chooser.hpp"
#include "sweep/merger.hpp"

namespace kloss::detail {

/// Orders the passes that take a block from logits to statistics, to a gradient, or to both.
/// `rows` is the memory of the block's own rows.
class Sweeper {
 public:
  /// Takes its memory as a Merger does.
  Sweeper(const Backend& backend, Communicator* communicator, const Chooser& chooser,
          const Block& largest, bool carries, Arena& arena);

  /// Whether `run` reads all of a row's logits before it writes any of that row's gradient.
  bool reads_once(const Block& block) const;
  /// What must be blank before `run`.
  Mailbox mailbox(const Block& block, Work work) const;
  void run(const Block& block, const RowMemory& rows, Work work) const;

  /// One round of statistics. They are complete, over all ranks, after the last block of columns.
  void round(const Block& block, Pass::Kind kind, const RowMemory& rows,
             BlockPlace place = {}) const;
  void statistics(const Block& block, const RowMemory& rows) const;
  /// In `backward`, the chooser has weighed these rows.
  void gradient(const Block& block, const RowMemory& rows) const;

 private:
  const SweepSchedule& schedule_;
  std::uint32_t* words_;
  Merger merger_;
  Chooser chooser_;
};

}  // namespace kloss::detail
