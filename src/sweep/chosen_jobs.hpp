// The steps for the few columns of each row that the caller chooses, or that top-k finds.
#pragma once

#include "lanes/team_sort.hpp"
#include "sweep/merge_jobs.hpp"
#include "terms/top_k_teacher.hpp"

namespace kloss::detail {

/// The caller's arrays. Those of a call that lacks them are null.
struct ChosenCall {
  int count = 0;  ///< of each row's ids
  Matrix ids;
  Matrix teacher_log_probs;
  Matrix upstream;
  Matrix log_probs;
  TopKTeacher teacher;
  std::int64_t vocab_size = 0;

  int top_count = 0;
  Matrix top_ids;
  Matrix top_log_probs;
};

/// Each row's ids in rising order, by the caller's rows.
struct ChosenMemory {
  int* columns;          ///< as in ChosenColumns
  std::uint16_t* slots;  ///< [rows, count]: where each stands among the row's ids
  ChosenRow* rows;
  ListedTeacher* teachers;
};

/// Sorts and checks each row's ids, and reduces what the caller gives at them.
struct ChooseJob {
  ChosenCall call;
  ChosenMemory memory;
  std::int64_t rows;
};

/// Copies the chosen logits that lie in a stored block.
struct PickJob {
  Block block;
};

/// Reduces the chosen logits that the first round sets aside for a tail.
struct ListedJob {
  Block block;
  /// If given, the logits have been picked, and these rows' first round is completed. If null, a
  /// single read follows: the job picks the logits, and fills ChosenColumns::listed.
  PackedStatistics* statistics;
};

/// From whole rows' statistics and chosen logits: the log-probabilities, the divergence, the
/// factors of the unchosen columns, and the gradient of the chosen ones.
struct WeighJob {
  ChosenCall call;
  ChosenMemory memory;
  Block block;
  RowMemory rows;
  float* patches;  ///< [rows, count]: that gradient, unscaled; null if none is wanted
};

/// Writes the gradient of the chosen columns that lie in a block.
struct PatchJob {
  Block block;
  const float* patches;
  const float* factors;  ///< if given, the block holds each row's gradient over its own
};

/// The first round of each row's runs of `columns`, if a float32 block was made in such tiles.
struct Tiles {
  Parts parts{};
  int columns = 0;
};

/// Keeps each row's likeliest columns, of a stored block and of those before it.
struct SelectJob {
  Block block;
  Tiles tiles;
  bool first;
  int count;
  SortKey* best;  ///< [rows, count]
};

/// Merges the ranks' likeliest columns, and writes them out.
struct RankJob {
  ChosenCall call;
  Block block;
  const PackedStatistics* statistics;
  const SortKey* best;  ///< [ranks, rows, count]
  int ranks;
};

}  // namespace kloss::detail
