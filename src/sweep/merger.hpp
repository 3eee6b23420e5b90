#pragma once

#include <exception>

#include "sweep/arena.hpp"
#include "sweep/backend.hpp"

namespace kloss::detail {

/// Thrown on the host, before any output is written, if any rank has a DataError.
struct DataErrorFound : std::exception {
  explicit DataErrorFound(const DataError& first) : error(first) {}
  DataError error;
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
  /// For ranks that have rows of their own: reports any rank's DataError on all of them.
  void share_error(RowMemory rows) const;
  /// What a Merger of no rows takes from its arena.
  static std::size_t bytes_to_share_error(const Communicator& peers) {
    return round_up<std::size_t>(peers.size() * Messages::bytes_for(0), Arena::alignment);
  }

 private:
  void exchange(Parts parts, const RowMemory& rows, BlockPlace place, bool same_rows) const;

  const Backend& backend_;
  Communicator* communicator_;
  Statistics<double>* carry_;
  char* messages_ = nullptr;
};

}  // namespace kloss::detail
