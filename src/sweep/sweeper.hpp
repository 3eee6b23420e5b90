#pragma once

#include <exception>

#include "sweep/arena.hpp"
#include "sweep/backend.hpp"

namespace kloss::detail {

/// Thrown on the host, before anything is written, if any rank has a label outside the vocabulary.
struct BadLabelFound : std::exception {
  explicit BadLabelFound(const BadLabel& first) : label(first) {}
  BadLabel label;
};

/// Orders the passes that take a block from logits to statistics, to a gradient, or to both.
/// `rows` is the memory of the block's own rows.
class Sweeper {
 public:
  /// Takes the memory for blocks up to the size of `largest`. Without a communicator this rank has
  /// all columns; they may come in several blocks if `carries`.
  Sweeper(const Backend& backend, Communicator* communicator, const Block& largest, bool carries,
          Arena& arena);

  /// Whether `run` reads all of a row's logits before it writes any of that row's gradient.
  bool reads_once(const Block& block) const;
  /// What must be blank before `run`.
  Mailbox mailbox(const Block& block, Work work) const;
  void run(const Block& block, const RowMemory& rows, Work work) const;

  /// One round of statistics. They are complete, over all ranks, after the last block of columns.
  void round(const Block& block, Pass::Kind kind, const RowMemory& rows,
             BlockPlace place = {}) const;
  void statistics(const Block& block, const RowMemory& rows) const;
  void gradient(const Block& block, const RowMemory& rows) const;

 private:
  void collect(Parts parts, const Messages& messages, const RowMemory& rows) const;

  const Backend& backend_;
  const SweepSchedule& schedule_;
  Communicator* communicator_;
  std::uint32_t* words_;
  Statistics<double>* carry_;
  char* messages_ = nullptr;
};

}  // namespace kloss::detail
