// The kernels that merge the parts of each row: its slices or tiles, its blocks, and its shards.
#pragma once

#include "rows/block.hpp"
#include "rows/row_memory.hpp"

namespace kloss::detail {

/// One round's encoded statistics, as [part][row][word]. The parts are slices, tiles or shards.
struct Parts {
  LossSpec spec;
  Fields round;
  const std::uint32_t* words;
  int count;
  std::int64_t stride;

  /// `count` parts for each of the block's rows, packed one part after another.
  static Parts of(const Block& block, Fields round, const std::uint32_t* words, int count) {
    return {block.spec, round, words, count, block.rows * word_count(block.spec, round)};
  }

  KLOSS_INLINE Statistics<float> at(int index, std::int64_t row) const {
    Statistics<float> part;
    decode(spec, round, words + row * word_count(spec, round) + index * stride, part);
    return part;
  }

  /// Merges one row's parts into `total`, in order. Returns false if a part marks the row as bad.
  template <class Sum>
  KLOSS_INLINE bool merge(const RowTask& task, std::int64_t row, Statistics<Sum>& total) const {
    // A producer may not have written an ignored row's parts.
    if (task.label.column == ignored_row) return true;
    const LossSpec own = spec_of_row(spec, task.temperatures);
    bool good = true;
    for (int index = 0; index < count; ++index) {
      const Statistics<float> part = at(index, row);
      good &= part.student_max <= infinity;
      Merge<Sum>{own, round}.join(total, part);
    }
    return good;
  }

  /// Stores this round of a whole row, and merges in the label's column. If the ids were set aside
  /// too, a ListedJob merges in both.
  KLOSS_INLINE void store(const RowTask& task, const Statistics<double>& total,
                          PackedStatistics& row) const {
    const bool is_first = round == Fields::first_round;
    Statistics<float> statistics;
    if (is_first) {
      row = {};
    } else {
      statistics = row.load(spec);
    }
    copy_fields(spec, round, statistics, total);
    if (is_first && spec.labels && !spec.sums_tail && !task.skipped())
      statistics = with_label(spec_of_row(spec, task.temperatures), statistics, task.label.column);
    row.store(spec, statistics);
  }
};

/// What the shards exchange in one round. Each message is a CallSummary, then each row's words.
struct Messages {
  char* first;
  std::int64_t bytes;  ///< of one message
  int count;

  static std::int64_t bytes_for(std::int64_t words) {
    return std::int64_t{sizeof(CallSummary)} + round_up(words * 4, 16);
  }
  static KLOSS_INLINE std::uint32_t* words_of(CallSummary* header) {
    return reinterpret_cast<std::uint32_t*>(header + 1);
  }
  KLOSS_INLINE CallSummary* header(int rank) const {
    return reinterpret_cast<CallSummary*>(first + rank * bytes);
  }

  /// The error in the lowest row of any shard, or else the first difference between the shards.
  KLOSS_INLINE DataError first_error() const {
    DataError result{};
    for (int rank = 0; rank < count; ++rank) result.take_if_earlier(header(rank)->error);
    for (int rank = 1; !result.found && rank < count; ++rank) {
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

/// Whether a block is the first, or the last, that a group of rows is swept in.
struct BlockPlace {
  bool first = true;
  bool last = true;
};

/// Merges each row's parts. The result goes to `carry` until the last block. Then it goes to this
/// shard's message if there is one, and otherwise to the row's statistics.
struct MergeJob {
  static constexpr const char* label = "kloss::merge";

  Parts parts;
  RowMemory memory;
  BlockPlace place;
  Statistics<double>* carry;
  CallSummary* message = nullptr;

  /// At least 1, since a message without rows still has its header.
  std::int64_t count() const { return Greatest{}(memory.rows, std::int64_t{1}); }

  KLOSS_INLINE void operator()(std::int64_t row) const {
    if (row == 0 && message != nullptr) *message = memory.state->latest;
    if (row == memory.rows) return;
    const LossSpec& spec = parts.spec;
    const RowTask& task = memory.tasks[row];
    Statistics<double> total = place.first ? empty_statistics<double>(spec) : carry[row];
    parts.merge(task, row, total);
    if (!place.last) {
      carry[row] = total;
    } else if (message == nullptr) {
      parts.store(task, total, memory.statistics[row]);
    } else {
      Statistics<float> own;
      copy_fields(spec, parts.round, own, total);
      // A NaN maximum, which cannot arise otherwise, tells the other shards that the row is bad.
      if (task.label.column == bad_row) own.student_max = not_a_number;
      encode(spec, parts.round, own,
             Messages::words_of(message) + row * word_count(spec, parts.round));
    }
  }
};

/// Merges each run of `group` parts into one, so that many threads share a row of many parts. A
/// few joins are accurate in float32, whose exponential a GPU has in hardware.
struct FoldJob {
  static constexpr const char* label = "kloss::fold";

  Parts parts;
  const RowTask* tasks;
  std::int64_t rows;
  int group;
  std::uint32_t* words;

  std::int64_t count() const { return rows * divide_up(parts.count, group); }

  /// Adjacent indices take adjacent rows, so that their loads coalesce.
  KLOSS_INLINE void operator()(std::int64_t index) const {
    const auto first = static_cast<int>(index / rows) * group;
    Parts run = parts;
    run.words += first * parts.stride;
    run.count = Least{}(group, parts.count - first);
    const std::int64_t row = index % rows;
    Statistics<float> total = empty_statistics<float>(run.spec);
    run.merge(tasks[row], row, total);
    encode(run.spec, run.round, total, words + index * word_count(run.spec, run.round));
  }
};

/// Merges all shards' messages into each row's statistics, and reports any shard's error.
struct CollectJob {
  static constexpr const char* label = "kloss::collect";

  Parts parts;
  RowMemory memory;
  Messages messages;

  std::int64_t count() const { return Greatest{}(memory.rows, std::int64_t{1}); }

  KLOSS_INLINE void operator()(std::int64_t row) const {
    const DataError error = messages.first_error();
    if (row == 0) error.report_to(memory.report);
    if (row == memory.rows) return;
    RowTask& task = memory.tasks[row];
    Statistics<double> total = empty_statistics<double>(parts.spec);
    const bool disagree = error.found && error.cause >= DataError::of_other_options;
    if (!parts.merge(task, row, total) || disagree) task.label.column = bad_row;
    parts.store(task, total, memory.statistics[row]);
  }
};

}  // namespace kloss::detail
