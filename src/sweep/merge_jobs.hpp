// The steps that merge the parts of each row.
#pragma once

#include "sweep/row_jobs.hpp"

namespace kloss::detail {

/// One round's encoded statistics, as [part][row][word]. The parts are slices, tiles or ranks.
struct Parts {
  LossSpec spec;
  Fields round;
  const std::uint32_t* words;
  int count;
  std::int64_t stride;
};

/// What the ranks exchange in one round. Each message is a CallSummary, then each row's words.
struct Messages {
  char* first;
  std::int64_t bytes;  ///< of one
  int count;
  bool same_rows;  ///< the ranks share a vocabulary, and so their calls must agree

  static std::int64_t bytes_for(std::int64_t words) {
    return std::int64_t{sizeof(CallSummary)} + round_up(words * 4, 16);
  }
  static KLOSS_INLINE std::uint32_t* words_of(CallSummary* header) {
    return reinterpret_cast<std::uint32_t*>(header + 1);
  }
  KLOSS_INLINE CallSummary* header(int rank) const {
    return reinterpret_cast<CallSummary*>(first + rank * bytes);
  }

  /// The error in the lowest row of any rank, or else the first difference between the ranks.
  KLOSS_INLINE DataError first_error() const {
    DataError result{};
    for (int rank = 0; rank < count; ++rank) {
      const DataError& error = header(rank)->error;
      if (!error.found || (result.found && error.row >= result.row)) continue;
      result = error;
      if (!same_rows) result.rank = rank;
    }
    if (result.found || !same_rows) return result;
    for (int rank = 1; rank < count; ++rank) {
      for (int part = 0; part < Digests::part_count; ++part) {
        if (header(rank)->digests.words[part] == header(0)->digests.words[part]) continue;
        return {.found = true,
                .cause = static_cast<DataError::Cause>(DataError::of_other_options + part),
                .rank = rank};
      }
    }
    return result;
  }
};

/// Where a block stands among the blocks that make up this rank's columns.
struct BlockPlace {
  bool first = true;
  bool last = true;
};

/// Merges each row's slices. The result goes to `carry` until the last block, and then to the row's
/// statistics or, if there is one, to this rank's message.
struct MergeJob {
  Parts parts;
  RowMemory memory;
  BlockPlace place;
  Statistics<double>* carry;
  CallSummary* message = nullptr;
};

/// Merges each run of `group` parts into one, so that many threads share a row of many parts.
struct FoldJob {
  Parts parts;
  const RowTask* tasks;
  std::int64_t rows;
  int group;
  std::uint32_t* words;
};

/// Merges all ranks' messages into each row's statistics.
struct CollectJob {
  Parts parts;
  RowMemory memory;
  Messages messages;
};

}  // namespace kloss::detail
