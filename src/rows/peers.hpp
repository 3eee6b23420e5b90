// Peers are ranks that make the same call on other rows, as a DTensor's do. They share one mean,
// and report one another's bad data.
#pragma once

#include "rows/reduction.hpp"
#include "rows/row_memory.hpp"

namespace kloss::detail {

/// What `prepare` finds, for an all-gather among the peers.
struct PeerMessage {
  DataError error;
  RowCounts counts;
};

/// Reports the error in the lowest row of any peer, and sets the denominators from all peers' rows.
struct PeersJob {
  static constexpr const char* label = "kloss::peers";

  RowReduction reduction;
  RowMemory memory;
  const PeerMessage* messages;
  int peers;
  int replicas;  ///< how many peers hold each row

  static std::int64_t count() { return 1; }

  KLOSS_INLINE void operator()(std::int64_t /*index*/) const {
    DataError error{};
    RowCounts counts;
    for (int peer = 0; peer < peers; ++peer) {
      if (error.take_if_earlier(messages[peer].error)) error.rank = peer;
      counts.add(messages[peer].counts);
    }
    error.report_to(memory.report);
    memory.state->denominators =
        reduction.denominators({counts.rows / replicas, counts.class_weight / replicas});
  }
};

}  // namespace kloss::detail
