#pragma once

#include "backend/team_grid.hpp"
#include "linear/layer_block.hpp"
#include "linear/sparse/features.hpp"

namespace kloss::detail {

/// Computes each row's chosen logits, as dot products with those rows of the weight.
struct DotsJob {
  static constexpr const char* label = "kloss::dots";
  static constexpr int teams_per_multiprocessor = 8;
  /// A team computes this many at a time, with one load of the hidden state.
  static constexpr int batch = 4;
  /// A row's teams take its batches in turn. Padding then costs no more than this many teams.
  static constexpr int most_teams_per_row = 8;

  struct Dots {
    float sum[batch]{};

    static KLOSS_INLINE Dots identity() { return {}; }
    static KLOSS_INLINE void join(Dots& into, const Dots& part) {
      KLOSS_UNROLL
      for (int i = 0; i < batch; ++i) into.sum[i] += part.sum[i];
    }
  };

  Block block;
  LayerBlock layer;
  int most_entries;  ///< a row with more is left to LongRows
  bool is_wide = has_wide_features(layer.weight, layer.features);
  int teams_per_row = Least{}(divide_up(block.chosen.count, +batch), +most_teams_per_row);

  TeamGrid teams() const { return {block.rows * teams_per_row, least_team_size}; }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const std::int64_t row = team.league_rank() / teams_per_row;
    const RowTask& task = block.tasks[row];
    if (task.skipped()) return;
    const Range entries = block.entries_of(task);
    if (entries.count > most_entries) return;
    const int* const columns = block.chosen.of(task) + entries.first;
    float* const logits = block.chosen.logits + row * block.chosen.count + entries.first;
    const auto count = static_cast<int>(entries.count);
    for (int first = team.league_rank() % teams_per_row * batch; first < count;
         first += teams_per_row * batch) {
      const auto column = [&](int i) {
        return columns[Least{}(first + i, count - 1)] - block.first_column;
      };
      const Dots own = with_storage(layer.weight.type, [&]<class T>(T) KLOSS_LAMBDA_INLINE {
        return share<T>(team, row, column);
      });
      const Dots dots = team.reduce(team.team_size(), Dots{}, [&](int, Dots& part) { part = own; });
      if (team.team_rank() != 0) continue;
      KLOSS_UNROLL
      for (int i = 0; i < batch; ++i) {
        if (first + i < count) logits[first + i] = finished(dots.sum[i], column(i));
      }
    }
  }

  /// This thread's share of a batch's sums.
  template <class T, class Team, class Column>
  KLOSS_INLINE Dots share(const Team& team, std::int64_t row, Column column) const {
    const T* weights[batch];
    KLOSS_UNROLL
    for (int i = 0; i < batch; ++i) weights[i] = reinterpret_cast<T*>(layer.weight.at(column(i)));
    const T* const hidden = reinterpret_cast<T*>(layer.hidden.at(row));
    Dots dots;
    for (int first = team.team_rank() * Features::parts; first < layer.features;
         first += team.team_size() * Features::parts) {
      Features values[batch];
      // Without a branch between them, all of the loads start before any is used.
      if (is_wide) {
        KLOSS_UNROLL
        for (int i = 0; i < batch; ++i)
          values[i] = unpack(load_wide<T, Features::parts>(weights[i] + first));
      } else {
        KLOSS_UNROLL
        for (int i = 0; i < batch; ++i)
          values[i] = load_features(weights[i] + first, layer.features - first);
      }
      const Features state = load_features(hidden + first, layer.features - first);
      KLOSS_UNROLL
      for (int i = 0; i < batch; ++i) dots.sum[i] += (values[i] * state).fold();
    }
    return dots;
  }

  KLOSS_INLINE float finished(float dot, int column) const {
    if (layer.bias.data != nullptr) dot += element(layer.bias, 0, column);
    return with_storage(layer.logit_type, [&]<class T>(T) { return widen(narrow<T>(dot)); });
  }
};

}  // namespace kloss::detail
