// What Hopper's producer does with a tile of logits, while that is in the accumulators.
#pragma once

#include "linear/hopper/fragment.hpp"
#include "linear/producer/tile_terms.hpp"
#include "sweep/variant.hpp"

namespace kloss::detail {

/// What an epilogue leaves in the accumulators, for CUTLASS to store.
enum class Leaves { exponentials, gradient, distances, distances_after_statistics };

/// Adds the bias, rounds if that was asked for, and puts -inf past the tile's `columns`.
template <class Share>
__device__ __forceinline__ void finish_logits(const LayerBlock& layer, const Share& share,
                                              int first, int columns) {
  const Matrix& bias = layer.bias;
  const auto add_bias = [&](const auto* values) {
    share.for_each_column([&](int column) {
      const float term = widen(values[first + min(column, columns - 1)]);
      return [=](float logit) { return logit + term; };
    });
  };
  if (bias.data != nullptr && bias.type == Type::float32)
    add_bias(static_cast<const float*>(bias.data));
  if (bias.data != nullptr && bias.type != Type::float32)
    add_bias(static_cast<const bfloat16*>(bias.data));
  if (layer.logit_type != Type::float32) {
    keep_branch();
    share.for_each_column(
        [](int) { return [](float logit) { return widen(narrow<bfloat16>(logit)); }; });
  }
  if (columns < hopper_tile_columns) {
    keep_branch();
    share.for_each_column([&](int column) {
      return [=](float logit) { return column < columns ? logit : -infinity; };
    });
  }
}

/// `block` has been narrowed by `Variant`.
template <class Variant, Leaves kLeaves, class Share>
__device__ __forceinline__ void apply_terms(const Production& production, const Block& block,
                                            const Share& share, int first_row, int tile) {
  using Lanes = typename Share::Lanes;
  constexpr int kUnroll = Variant::is_minimal ? Share::rows : 1;
  constexpr bool has_statistics =
      kLeaves == Leaves::exponentials || kLeaves == Leaves::distances_after_statistics;
  const int first = tile * hopper_tile_columns;
  // A cluster may reach past the last tile.
  if (first >= block.columns) return;
  int labels[Share::rows];
  float references[Share::rows];
  KLOSS_UNROLL
  for (int r = 0; r < Share::rows; ++r) {
    const int row = first_row + share.row(r);
    labels[r] = row < block.rows ? block.tasks[row].label.column : ignored_row;
    references[r] =
        row < block.rows && production.references != nullptr ? production.references[row] : 0;
  }
  // Each of the threads that share four rows looks up one row's chosen columns and argmax bound.
  const int own_row = first_row + share.row(share.thread % Share::sharing);
  const TileEntry found = has_statistics ? TileEntry::find(block, own_row, first) : TileEntry{};
  const float bound = has_statistics && block.spec.argmax && own_row < block.rows
                          ? __ldcg(production.argmax_bounds + own_row)
                          : infinity;
  finish_logits(production.layer, share, first, block.columns - first);
  if (const Matrix& logits = production.logits;
      Variant::serves(feature::storing) && has_statistics && logits.data != nullptr) {
    share.write(static_cast<float*>(logits.data) + first_row * logits.pitch + first, logits.pitch,
                static_cast<int>(block.rows - first_row), block.columns - first);
  }

  const auto holds = [&](int column) { return share.holds(column); };
  const auto across = [&](Fields fields, Statistics<float>& sums) {
    const auto over_threads = [](auto join, auto& value) {
      value = join(value, __shfl_xor_sync(~0U, value, 1));
      value = join(value, __shfl_xor_sync(~0U, value, 2));
    };
    for_each_field(block.spec, fields, over_threads, sums);
  };
  // `rotate` moves each row in turn into the first row's registers, so the loop need not be
  // unrolled. Unrolled, all but the minimal variants would outgrow the instruction cache.
  KLOSS_UNROLL_BY_TEMPLATE_ARGUMENT
  for (int r = 0; r < Share::rows; ++r) {
    Chunk<Lanes> chunks[Share::chunks];
    KLOSS_UNROLL
    for (int i = 0; i < Share::chunks; ++i) {
      const int column = first + share.column(i);
      // The limit of `width - 1` keeps Chunk::whole() false, since these columns are not
      // adjacent. It masks no lane, because none lies at the very end of the span.
      chunks[i] = {Lanes::of([&](int lane) { return share.at(0, i, lane); }), 0,
                   block.first_column + column, 0, min(block.columns - column, Lanes::width - 1)};
    }
    const auto of_row = [&](auto value) { return __shfl_sync(~0U, value, r, Share::sharing); };
    TileRow at{.row = first_row + share.row(r),
               .tile = tile,
               .first = first,
               .end = min(block.columns, first + hopper_tile_columns),
               .leads = share.thread % Share::sharing == 0,
               .label = labels[0],
               .reference = references[0]};
    if constexpr (has_statistics) {
      if (Variant::serves(feature::chosen)) at.chosen = {of_row(found.entry), of_row(found.column)};
      if (block.spec.argmax) at.argmax_bound = of_row(bound);
      tile_statistics<Variant, kLeaves != Leaves::exponentials>(production, block, at, chunks,
                                                                holds, across);
    }
    if constexpr (kLeaves == Leaves::gradient) {
      tile_gradient(production, block, at, chunks);
    } else if constexpr (kLeaves != Leaves::exponentials) {
      tile_distances(production, block, at, chunks, across);
    }
    share.rotate(chunks);
    KLOSS_UNROLL
    for (int next = 1; next < Share::rows; ++next) {
      labels[next - 1] = labels[next];
      references[next - 1] = references[next];
    }
  }
}

}  // namespace kloss::detail
