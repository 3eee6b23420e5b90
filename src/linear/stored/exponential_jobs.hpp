// The kernels around a producer that stores exponentials (terms/exponentials.hpp) in place of
// logits.
#pragma once

#include "linear/layer_block.hpp"
#include "rows/merge.hpp"
#include "rows/slice.hpp"
#include "sweep/variant.hpp"
#include "terms/exponentials.hpp"

namespace kloss::detail {

inline constexpr int halves_per_access = wide_bytes / sizeof(bfloat16);

/// Computes each row's reference logit r (terms/exponentials.hpp) as the dot product of its hidden
/// state with one row of the weight, and clears `out_of_range`. r only sets the scale of the stored
/// exponentials, so it may be inexact. But it must not exceed the logit that the GEMM computes for
/// that column, so two margins are subtracted.
struct ReferenceJob {
  static constexpr const char* label = "kloss::references";

  /// Times each product's magnitude, this covers the float32 errors of this sum and the GEMM's.
  static constexpr float sum_margin = 0x1p-12F;
  /// Times the logit's magnitude, this covers `round_logits`.
  static constexpr float rounding_margin = 0x1p-7F;

  Block block;
  LayerBlock layer;
  Matrix ids;
  float* references;
  SharedState* state;

  TeamGrid teams() const { return {block.rows}; }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    constexpr int width = halves_per_access;
    const int row = team.league_rank();
    const RowTask& task = block.tasks[row];
    float logit = 0;
    if (!task.skipped() && block.columns > 0) {
      const int column = likely_column(task);
      team.sum(layer.features / width, logit, [&](int i, float& sum) {
        const auto products =
            unpack(load_wide<bfloat16, width>(layer.hidden.at(row, i * width))) *
            unpack(load_wide<bfloat16, width>(layer.weight.at(column, i * width)));
        sum += (products - magnitude(products) * sum_margin).fold();
      });
      if (layer.bias.data != nullptr) logit += element(layer.bias, 0, column);
      logit -= fabsf(logit) * (layer.logit_type == Type::float32 ? sum_margin : rounding_margin);
    }
    if (team.team_rank() != 0) return;
    references[row] = fabsf(logit) < infinity ? logit : -FLT_MAX;
    if (row == 0) state->out_of_range = false;
  }

  /// The label's column if this rank holds it, or else the first id's, or else the first column.
  KLOSS_INLINE int likely_column(const RowTask& task) const {
    int column = block.label_column(task);
    if (column == no_column && ids.data != nullptr)
      column = block.place_of(static_cast<int>(ids.row(task.number).integer(0)));
    return column != no_column ? column : 0;
  }
};

/// A block whose `gradient` holds exponentials, and whose rows have their statistics.
struct Exponentials {
  Block block;
  RowMemory memory;
  const float* references;
  bool is_ranged;  ///< see `ranged_bits`

  KLOSS_INLINE StoredScale scale(const LossSpec& spec, const Statistics<float>& statistics,
                                 std::int64_t row) const {
    return StoredScale::of(spec, statistics, references[row], is_ranged);
  }

  /// Whether only a row's chosen columns have a gradient. A factor of 0 would erase it.
  static KLOSS_INLINE bool is_only_chosen(const RowTask& task, const RowGradient& gradient) {
    return task.chosen.bound != 0 && gradient.exp_factor() == 0 && !gradient.has_far_tail();
  }

  /// The label's column has no stored exponential, so its gradient comes from its logit.
  static KLOSS_INLINE float at_label(const RowTask& task, const Statistics<float>& statistics,
                                     const RowGradient& gradient) {
    return gradient.at_column(statistics.label_logit, task.label.column, task.label);
  }

  static KLOSS_INLINE void write(const Block& block, std::int64_t row, int column, float value) {
    *reinterpret_cast<bfloat16*>(block.gradient.at(row, column)) = narrow<bfloat16>(value);
  }
};

/// The portable producer stores a tile before it knows the row's maximum. So it may have scaled the
/// tile into range by a power of two of the tile's own. This multiplies each tile of such a row by
/// another power of two, so that the whole row has one scale. Other rows return at once.
struct RebaseJob {
  static constexpr const char* label = "kloss::rebase";

  Exponentials stored;
  Parts tiles;
  int tile_columns;

  TeamGrid teams() const { return {stored.block.rows, least_team_size * 2}; }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    constexpr int width = halves_per_access;
    const int row = team.league_rank();
    const Block block = stored.block.for_row(row);
    if (block.tasks[row].skipped()) return;
    const LossSpec& spec = block.spec;
    const Statistics<float> statistics = stored.memory.statistics[row].load(spec);
    const auto bits_of = [&](const Statistics<float>& part) {
      return stored_bits(spec.student, part.student_max, stored.references[row]);
    };
    if (is_stored_as_it_is(spec, bits_of(statistics))) return;
    const StoredScale scale = stored.scale(spec, statistics, row);
    for (int tile = 0; tile < tiles.count; ++tile) {
      const Statistics<float> part = tiles.at(tile, row);
      const float bits =
          scale.bits_at(spec.student, part.student_max) - ranged_bits(spec, bits_of(part));
      // In two steps, since the factor may underflow where its products do not. Each is exact.
      const float half = floorf(Greatest{}(bits, -300.0F) / 2);
      const float factors[] = {Math<float>::exp2(half), Math<float>::exp2(bits - half)};
      const int end = Least{}((tile + 1) * tile_columns, block.columns);
      for (int i = tile * tile_columns + team.team_rank() * width; i < end;
           i += team.team_size() * width) {
        void* const chunk = block.gradient.at(row, i);
        const auto values = unpack(load_wide<bfloat16, width>(chunk));
        store_wide(chunk, pack<bfloat16>(values * factors[0] * factors[1]));
      }
    }
  }
};

/// Replaces the exponentials by the gradient, and sets the factors to 1. Smoothing and the
/// entropy's gradient need that. With `kIfOutOfRange`, it runs only if the state says so, and
/// counts the block.
template <bool kIfOutOfRange>
struct RewriteJob {
  static constexpr const char* label = "kloss::rewrite";
  using Narrowed =
      Variant<bfloat16, feature::linear | feature::no_teacher | feature::entropy | feature::rare |
                            feature::row_temperatures | feature::chosen |
                            (kIfOutOfRange ? feature::capped : feature::smoothing)>;

  Exponentials stored;
  float* factors;
  Slicing slicing{stored.block};

  TeamGrid teams() const { return {stored.block.rows * slicing.slices}; }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    SharedState& state = *stored.memory.state;
    if (kIfOutOfRange && !state.out_of_range) return;
    const bool leads = team.team_rank() == 0;
    if (kIfOutOfRange && leads && team.league_rank() == 0) ++state.recomputed_blocks;
    const int row = team.league_rank() / slicing.slices;
    const int index = team.league_rank() % slicing.slices;
    if (leads && index == 0) factors[row] = 1;
    const Block block = Narrowed::narrow(stored.block).for_row(row);
    const RowTask task = block.tasks[row];
    if (task.label.column == ignored_row) return;
    const Slice<bfloat16> slice(block, slicing, row, index);
    if (!task.has_gradient(*block.denominators)) return slice.fill_with_zeros(team);

    const Statistics<float> statistics = stored.memory.statistics[row].load(block.spec);
    const RowGradient gradient = block.gradient_of(task, statistics);
    const StoredRow exponentials(block.spec, gradient, statistics,
                                 stored.scale(block.spec, statistics, row));
    slice.transform<Narrowed::chunks_per_batch>(
        team, [&](const Chunk<Slice<bfloat16>::Lanes>& chunk)
                  KLOSS_LAMBDA_INLINE { return exponentials.gradient(chunk); });
    const int column = block.label_column(task);
    if (!slice.holds(column)) return;
    team.team_barrier();
    if (leads)
      Exponentials::write(block, row, column, Exponentials::at_label(task, statistics, gradient));
  }
};

/// Writes zeros over each row in which only the chosen columns have a gradient.
struct ClearJob {
  static constexpr const char* label = "kloss::clear";

  Exponentials stored;

  TeamGrid teams() const { return {stored.block.rows}; }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    constexpr int width = halves_per_access;
    const int row = team.league_rank();
    const Block block = stored.block.for_row(row);
    const RowTask task = block.tasks[row];
    if (task.skipped()) return;
    const Statistics<float> statistics = stored.memory.statistics[row].load(block.spec);
    if (!Exponentials::is_only_chosen(task, block.gradient_of(task, statistics))) return;
    for (int i = team.team_rank() * width; i < block.columns; i += team.team_size() * width)
      store_wide(block.gradient.at(row, i), Stored<bfloat16, width>{});
  }
};

/// Computes each row's factor, and writes the label's column from its logit. Sets `out_of_range` if
/// any row's gradient cannot be had from its exponentials.
struct FactorJob {
  static constexpr const char* label = "kloss::factors";

  Exponentials stored;
  float* factors;
  bool rewritten;  ///< a RewriteJob has run, so the factors are 1
  /// The end of this rank's columns. A row's blocks share one factor, so each checks the label.
  int end_column;

  std::int64_t count() const { return stored.block.rows; }

  KLOSS_INLINE void operator()(std::int64_t row) const {
    const RowTask task = stored.block.tasks[row];
    factors[row] = 0;
    if (task.label.column == ignored_row) return;
    if (!task.has_gradient(*stored.block.denominators) || !finish_row(row, task))
      stored.memory.state->out_of_range = true;
  }

  /// Returns whether the row is in range.
  KLOSS_INLINE bool finish_row(std::int64_t row, const RowTask& task) const {
    const Block block = stored.block.for_row(row);
    const Statistics<float> statistics = stored.memory.statistics[row].load(block.spec);
    const RowGradient gradient = block.gradient_of(task, statistics);
    const StoredRow exponentials(block.spec, gradient, statistics,
                                 stored.scale(block.spec, statistics, row));
    const float factor = factors[row] =
        rewritten || Exponentials::is_only_chosen(task, gradient) ? 1 : exponentials.factor();
    if (!exponentials.in_range(factor) || !(statistics.student_sum > 0)) return false;
    if (task.chosen.bound != 0 && !StoredRow::is_storable(task.chosen.bound / factor)) return false;

    if (task.label.column < block.first_column || task.label.column >= end_column) return true;
    const float value = Exponentials::at_label(task, statistics, gradient);
    const float unscaled = value == 0 ? 0 : value / factor;
    if (const int column = block.label_column(task); column != no_column)
      Exponentials::write(block, row, column, unscaled);
    return StoredRow::is_storable(unscaled);
  }
};

}  // namespace kloss::detail
