// The GEMM seam's second kind of product: logits that go from the accumulators straight into the
// terms, and never reach memory.
#pragma once

#include <memory>

#include "sweep/exponential_jobs.hpp"
#include "sweep/schedule.hpp"
#include "terms/exponentials.hpp"

namespace kloss::detail {

/// Each tile of this many columns gives one part of its rows' statistics.
inline constexpr int epilogue_tile_columns = 192;

/// One pass over a block of logits without a teacher's. What it stores goes to the block's
/// gradient, in bfloat16, with rows on 16-byte boundaries. It may fill each row up to the next.
struct EpilogueProduct {
  LayerBlock layer;
  bool round_logits;
  Block block;
  Pass pass;  ///< `first_round` or `gradient`
  /// If given, the first round also stores the exponentials. It may then have no `words`.
  const float* references = nullptr;
  /// If these are given, the gradient is made only if the state says `out_of_range`. It then sets
  /// the factors to 1, and counts the block.
  SharedState* state = nullptr;
  float* factors = nullptr;
  /// If given, the first round also stores the logits here, in float32, with rows as above.
  Matrix logits{};

  KLOSS_INLINE bool stores() const { return pass.kind == Pass::gradient || references != nullptr; }
};

class EpilogueGemm {
 public:
  virtual ~EpilogueGemm() = default;

  virtual const char* name() const = 0;
  /// The block has rows and columns.
  virtual void run(const EpilogueProduct& product) const = 0;
};

/// Defined if the build has CUTLASS. Null unless the device is a Hopper.
std::unique_ptr<EpilogueGemm> make_hopper_gemm(int device, void* stream, int multiprocessors);

// What an epilogue does with one row of one tile. Several threads may share that row, each with
// some of its chunks, whose logits are replaced by what is to be stored. One of the threads
// `leads`.

/// The logit of `column`, or 0 if no chunk has it. If `removes`, -inf takes its place.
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

/// A row's first chosen column from a tile's start on.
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

/// Picks the chosen logits from `first` up to `end`, and for a tail sets them aside.
/// `holds(column)` says whether this thread has a column.
template <class Lanes, int kCount, class Holds>
KLOSS_INLINE void pick_in_tile(const Block& block, int row, int label, TileEntry first, int end,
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

/// `across(fields, statistics)` joins those fields over the threads. `kUnrolled` says that the rows
/// are not in a loop: there a branch for dropped rows saves registers, and in a loop it costs them.
/// `kNeedsHoles` is that of a Variant.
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
    pick_in_tile(block, row, label, chosen, end, chunks, holds);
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
    if (row == 0) ++product.state->blocks_made_again;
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
