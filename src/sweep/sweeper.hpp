#pragma once

#include "chosen/chosen_steps.hpp"
#include "rows/merger.hpp"
#include "sweep/schedule.hpp"

namespace kloss::detail {

/// Orders the passes that take a stored block from logits to statistics, to a gradient, or to both.
/// Each `rows` argument is the memory of the block's own rows.
class Sweeper {
 public:
  /// Takes memory for blocks up to the size of `largest`.
  Sweeper(const SweepKernels& kernels, const Merger& merger, const ChosenSteps& chosen,
          const Block& largest, Arena& arena);

  /// Whether `run`, given both kinds of work, takes a single read. It then reads all of a row's
  /// logits before it writes any of that row's gradient.
  bool reads_once(const Block& block) const;
  /// The words that must be blank before `run`.
  Mailbox mailbox(const Block& block) const;
  void run(const Block& block, const RowMemory& rows, Work work) const;
  /// Both kinds of work, where no `prepare` has blanked the mailbox.
  void run_alone(const Block& block, const RowMemory& rows) const;

  /// One round of statistics. After the last block of columns, it is complete over all shards.
  void round(const Block& block, Pass::Kind kind, const RowMemory& rows,
             BlockPlace place = {}) const;
  /// All that comes before the gradient. `backward` finds the statistics saved.
  void before_gradient(const Block& block, const RowMemory& rows, Work work) const;
  void gradient(const Block& block, const RowMemory& rows) const;

 private:
  Parts sweep(const Block& block, const Pass& pass) const;

  const SweepKernels& kernels_;
  std::uint32_t* words_;
  Merger merger_;
  ChosenSteps chosen_;
};

}  // namespace kloss::detail
