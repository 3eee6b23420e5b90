#pragma once

#include <exception>

#include "sweep/arena.hpp"
#include "sweep/backend.hpp"

namespace kloss::detail {

/// Thrown on the host, before anything is written, if any rank has a BadLabel.
struct BadLabelFound : std::exception {
  explicit BadLabelFound(const BadLabel& first) : label(first) {}
  BadLabel label;
};

/// Merges the parts of a block's rows with this rank's other blocks, and then with the other ranks.
class Merger {
 public:
  /// Takes the memory for blocks up to the size of `largest`. Without a communicator this rank has
  /// all columns; they may come in several blocks if `carries`.
  Merger(const Backend& backend, Communicator* communicator, const Block& largest, bool carries,
         Arena& arena);

  bool is_sharded() const { return communicator_ != nullptr; }
  /// The round is complete in `rows` after the last block of columns.
  void merge(Parts parts, const RowMemory& rows, BlockPlace place) const;

 private:
  const Backend& backend_;
  Communicator* communicator_;
  Statistics<double>* carry_;
  char* messages_ = nullptr;
};

}  // namespace kloss::detail
