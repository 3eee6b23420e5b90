// What an epilogue does with one row of one tile. Several threads may share the row, each with some
// of its chunks, and one of them `leads`. The chunks' logits are replaced by what is to be stored.
#pragma once

#include "linear/epilogue/epilogue_gemm.hpp"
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

/// A row's first chosen column that is not before the tile.
struct TileEntry {
  int entry = 0;
  int column = no_column;

  static KLOSS_INLINE TileEntry find(const Block& block, int row, int tile) {
    if (block.chosen.count == 0 || row >= block.rows || block.tasks[row].skipped()) return {};
    const RowTask& task = block.tasks[row];
    const ChosenCursor found =
        block.chosen.from(task, block.first_column + tile * epilogue_tile_columns);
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

/// `across(fields, statistics)` joins those fields over the row's threads. `kUnrolled` says that
/// the loop over rows is unrolled; only then does a real branch for ignored rows save registers.
/// `kNeedsHoles` says that set-aside columns must be masked, and not only hold -inf.
template <bool kUnrolled, bool kNeedsHoles, class Lanes, int kCount, class Holds, class Across>
KLOSS_INLINE void tile_statistics(const EpilogueProduct& product, const Block& block, int row,
                                  int tile, int label, float reference, TileEntry chosen,
                                  bool leads, Chunk<Lanes> (&chunks)[kCount], Holds holds,
                                  Across across) {
  const LossSpec spec = block.for_row(Least{}(std::int64_t{row}, block.rows - 1)).spec;
  Statistics<float> sums = empty_statistics<float>(spec);
  const int end = block.first_column + Least{}(block.columns, (tile + 1) * epilogue_tile_columns);
  SetAside set_aside{label};
  if (block.chosen.count > 0 && chosen.column < end) {
    gather_in_tile(block, row, label, chosen, end, chunks, holds);
    if (spec.sums_tail)
      set_aside.ids = {block.chosen.of(block.tasks[row]) + chosen.entry, chosen.column};
  }
  if (label >= block.first_column + tile * epilogue_tile_columns && label < end) {
    keep_branch();
    sums.label_logit = take_logit(chunks, label, true);
  }
  Statistics<float> maxima = empty_statistics<float>(spec);
  sums.student_max = raise_maxima(spec, chunks, maxima).student_max;
  across(Fields::maxima, sums);
  const Accumulator accumulator(spec, Fields::first_round, sums);
  const ExponentialStore store(spec, sums.student_max, reference);
  KLOSS_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if constexpr (kNeedsHoles) chunks[i].holes = set_aside.lanes_in(chunks[i]);
    chunks[i].student = store.of(accumulator.add(chunks[i], sums));
  }
  across(Fields::sums, sums);
  if (label < 0) {
    if constexpr (kUnrolled) keep_branch();
    sums = empty_statistics<float>(spec);
    KLOSS_UNROLL
    for (int i = 0; i < kCount; ++i) chunks[i].student = 0;
  }
  if (!leads || row >= block.rows || product.pass.words == nullptr) return;
  const std::int64_t part = tile * block.rows + row;
  encode(spec, Fields::first_round, sums,
         product.pass.words + part * word_count(spec, Fields::first_round));
}

template <class Lanes, int kCount>
KLOSS_INLINE void tile_gradient(const EpilogueProduct& product, const Block& block, int row,
                                int tile, int label, bool leads, Chunk<Lanes> (&chunks)[kCount]) {
  if (product.state != nullptr && tile == 0 && leads && row < block.rows) {
    product.factors[row] = 1;
    if (row == 0) ++product.state->recomputed_blocks;
  }
  if (label < 0 || block.denominators->no_gradient) {
    KLOSS_UNROLL
    for (int i = 0; i < kCount; ++i) chunks[i].student = 0;
    return;
  }
  const RowTask& task = block.tasks[row];
  const LossSpec spec = spec_of_row(block.spec, task.temperatures);
  const RowGradient gradient =
      Row(spec, task.label, product.pass.rows[row].load(spec)).gradient(block.factors(task));
  KLOSS_UNROLL
  for (int i = 0; i < kCount; ++i) {
    chunks[i].label_lane = label - chunks[i].column;
    chunks[i].student = gradient.at(chunks[i]);
  }
}

}  // namespace kloss::detail
