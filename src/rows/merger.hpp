#pragma once

#include <exception>

#include "backend/arena.hpp"
#include "backend/backend.hpp"
#include "rows/merge.hpp"

namespace kloss::detail {

/// Thrown by a call on the host, before it writes any output, if any shard has bad data.
struct DataErrorFound : std::exception {
  explicit DataErrorFound(const DataError& first) : error(first) {}
  DataError error;
};

/// Merges the parts of a block's rows with this rank's other blocks, and then with the other
/// shards.
class Merger {
 public:
  /// Takes memory for blocks up to the size of `largest`. `communicator` is null unless the call is
  /// sharded. `carries` says that a row's columns come in several blocks.
  Merger(const Backend& backend, Communicator* communicator, const Block& largest, bool carries,
         Arena& arena);

  bool is_sharded() const { return communicator_ != nullptr; }
  /// After the last block of columns, `rows` holds the complete round.
  void merge(Parts parts, const RowMemory& rows, BlockPlace place) const;

 private:
  const Backend& backend_;
  Communicator* communicator_;
  Statistics<double>* carry_;
  char* messages_ = nullptr;
};

}  // namespace kloss::detail
