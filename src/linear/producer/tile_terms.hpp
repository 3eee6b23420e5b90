// What a fused producer does with one row of one tile. Several threads may share the row, each with
// some of its chunks, and one of them `leads`. The chunks' logits are replaced by what is to be
// stored.
#pragma once

#include "linear/producer/producer.hpp"
#include "terms/exponentials.hpp"

namespace kloss::detail {

/// Returns the logit of `column`, or 0 if no chunk has it. If `removes`, -inf takes its place.
template <class Lanes, int kCount>
KLOSS_INLINE float take_logit(Chunk<Lanes> (&chunks)[kCount], int column, bool removes) {
  Lanes found = 0;
  KLOSS_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const auto lane = static_cast<float>(column - chunks[i].column);
    found = if_equal(Lanes::lane_numbers(), lane, chunks[i].student, found);
    if (removes)
      chunks[i].student = if_equal(Lanes::lane_numbers(), lane, -infinity, chunks[i].student);
  }
  return found.fold();
}

template <class Lanes, int kCount>
KLOSS_INLINE void put_logit(Chunk<Lanes> (&chunks)[kCount], int column, float logit) {
  KLOSS_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const auto lane = static_cast<float>(column - chunks[i].column);
    chunks[i].student = if_equal(Lanes::lane_numbers(), lane, logit, chunks[i].student);
  }
}

/// A row's first chosen column that is not before the tile.
struct TileEntry {
  int entry = 0;
  int column = no_column;

  /// `first` is the tile's first column in the block.
  static KLOSS_INLINE TileEntry find(const Block& block, int row, int first) {
    if (block.chosen.count == 0 || row >= block.rows || block.tasks[row].skipped()) return {};
    const RowTask& task = block.tasks[row];
    const ChosenCursor found = block.chosen.from(task, block.first_column + first);
    return {static_cast<int>(found.place - block.chosen.of(task)), found.column};
  }
};

/// Gathers the chosen logits from `first` up to the column `end`. For a tail, it sets them aside.
/// `holds(column)` says whether this thread has a column.
template <class Lanes, int kCount, class Holds>
KLOSS_INLINE void gather_in_tile(const Block& block, int row, int label, TileEntry first, int end,
                                 Chunk<Lanes> (&chunks)[kCount], Holds holds) {
  const int* next = block.chosen.of(block.tasks[row]) + first.entry;
  float* target = block.chosen.logits + std::int64_t{row} * block.chosen.count + first.entry;
  KLOSS_DO_NOT_UNROLL
  for (int column = first.column, following = 0; column < end; column = following, ++target) {
    following = *++next;
    const float x = take_logit(chunks, column, block.spec.sums_tail && column != label);
    if (holds(column - block.first_column)) *target = x;
  }
}

/// One row of one tile.
struct TileRow {
  int row;
  int tile;
  int first;  ///< the tile's first column in the block
  int end;
  bool leads;
  int label;
  float reference;
  float argmax_bound;
  TileEntry chosen;
};

/// `across(fields, statistics)` joins those fields over the row's threads. With `kKeepsLogits` the
/// chunks stay as they are, and otherwise they become the stored exponentials.
template <class Variant, bool kKeepsLogits, class Lanes, int kCount, class Holds, class Across>
KLOSS_INLINE void tile_statistics(const Production& production, const Block& block,
                                  const TileRow& at, Chunk<Lanes> (&chunks)[kCount], Holds holds,
                                  Across across) {
  const LossSpec spec = block.for_row(Least{}(std::int64_t{at.row}, block.rows - 1)).spec;
  const bool writes = at.leads && at.row < block.rows;
  Statistics<float> sums = empty_statistics<float>(spec);
  const int end = block.first_column + at.end;
  SetAside set_aside{at.label};
  if (block.chosen.count > 0 && at.chosen.column < end) {
    gather_in_tile(block, at.row, at.label, at.chosen, end, chunks, holds);
    if (spec.sums_tail)
      set_aside.ids = {block.chosen.of(block.tasks[at.row]) + at.chosen.entry, at.chosen.column};
  }
  const bool has_label = at.label >= block.first_column + at.first && at.label < end;
  if (has_label) {
    keep_branch();
    sums.label_logit = take_logit(chunks, at.label, true);
  }
  Statistics<float> maxima = empty_statistics<float>(spec);
  sums.student_max = raise_maxima(spec, chunks, maxima).student_max;
  across(Fields::maxima, sums);
  // Few tiles have a maximum above all earlier ones, and only those can hold the argmax.
  if (spec.argmax && !(sums.student_max < at.argmax_bound)) {
    keep_branch();
    KLOSS_UNROLL
    for (int i = 0; i < kCount; ++i) find_argmax(chunks[i], sums.student_max, sums.argmax);
    if (writes) *static_cast<volatile float*>(production.argmax_bounds + at.row) = sums.student_max;
  }
  LossSpec without_argmax = spec;
  without_argmax.argmax = false;
  const Accumulator accumulator(without_argmax, Fields::first_round, sums);
  const ExponentialStore store(spec, stored_bits(spec.student, sums.student_max, at.reference));
  KLOSS_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if constexpr (Variant::needs_holes) chunks[i].holes = set_aside.lanes_in(chunks[i]);
    const Shifted<Lanes> shifted = accumulator.add(chunks[i], sums);
    if constexpr (!kKeepsLogits) chunks[i].student = store.of(shifted);
  }
  across(Fields::sums, sums);
  if (kKeepsLogits && has_label) {
    keep_branch();
    put_logit(chunks, at.label, sums.label_logit);
  }
  if (at.label < 0) {
    // A real branch saves registers only where the loop over rows is unrolled.
    if constexpr (Variant::is_minimal) keep_branch();
    sums = empty_statistics<float>(spec);
    KLOSS_UNROLL
    for (int i = 0; i < kCount; ++i) chunks[i].student = 0;
  }
  if (!writes || production.pass.words == nullptr) return;
  const std::int64_t part = at.tile * block.rows + at.row;
  encode(spec, Fields::first_round, sums,
         production.pass.words + part * word_count(spec, Fields::first_round));
}

/// The tile is one run.
template <class Lanes, int kCount, class Across>
KLOSS_INLINE void tile_distances(const Production& production, const Block& block,
                                 const TileRow& at, Chunk<Lanes> (&chunks)[kCount], Across across) {
  Lanes highest = RunOrigins::floor;
  KLOSS_UNROLL
  for (int i = 0; i < kCount; ++i) highest = at_least(chunks[i].student, highest);
  Statistics<float> run{highest.greatest()};
  across(Fields::maxima, run);
  const float origin = RunOrigins::origin_for(run.student_max);
  KLOSS_UNROLL
  for (int i = 0; i < kCount; ++i) chunks[i].student = chunks[i].student - origin;
  if (at.leads && at.row < block.rows) production.origins.of(at.row, at.first) = origin;
}

template <class Lanes, int kCount>
KLOSS_INLINE void tile_gradient(const Production& production, const Block& block, const TileRow& at,
                                Chunk<Lanes> (&chunks)[kCount]) {
  const int row = at.row;
  if (production.state != nullptr && at.tile == 0 && at.leads && row < block.rows) {
    production.factors[row] = 1;
    if (row == 0) ++production.state->recomputed_blocks;
  }
  if (at.label < 0 || block.denominators->no_gradient) {
    KLOSS_UNROLL
    for (int i = 0; i < kCount; ++i) chunks[i].student = 0;
    return;
  }
  const RowTask& task = block.tasks[row];
  const LossSpec spec = spec_of_row(block.spec, task.temperatures);
  const RowGradient gradient =
      Row(spec, task.label, production.pass.rows[row].load(spec)).gradient(block.factors(task));
  KLOSS_UNROLL
  for (int i = 0; i < kCount; ++i) {
    chunks[i].label_lane = at.label - chunks[i].column;
    chunks[i].student = gradient.at(chunks[i]);
  }
}

}  // namespace kloss::detail
