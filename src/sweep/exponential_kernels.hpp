#pragma once

#include "lanes/small_teams.hpp"
#include "sweep/exponential_jobs.hpp"
#include "sweep/slice.hpp"
#include "sweep/variant.hpp"
#include "terms/exponentials.hpp"

namespace kloss::detail {

/// One team for each row. A rough value serves: any reference gives the same statistics.
struct ReferenceKernel {
  static constexpr int width = wide_bytes / sizeof(bfloat16);

  ReferenceJob job;

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const LayerBlock& layer = job.layer;
    const int row = team.league_rank();
    const RowTask& task = job.block.tasks[row];
    float logit = 0;
    if (!task.skipped() && job.block.columns > 0) {
      const int column = likely_column(task);
      const auto add = [&](int i, float& sum) {
        sum += (unpack(load_wide<bfloat16, width>(layer.hidden.at(row, i * width))) *
                unpack(load_wide<bfloat16, width>(layer.weight.at(column, i * width))))
                   .fold();
      };
      reduce_in_team(team, layer.features / width, add, Kokkos::Sum<float>(logit));
      if (layer.bias.data != nullptr) {
        logit += with_storage(layer.bias.type, [&]<class T>(T) {
          return widen(static_cast<const T*>(layer.bias.data)[column]);
        });
      }
    }
    if (team.team_rank() != 0) return;
    job.references[row] = fabsf(logit) < infinity ? logit : 0;
    if (row == 0) job.state->out_of_range = false;
  }

  KLOSS_INLINE int likely_column(const RowTask& task) const {
    int column = job.block.label_column(task);
    if (column == no_column && job.ids.data != nullptr)
      column = job.block.place_of(static_cast<int>(job.ids.row(task.number).integer(0)));
    return column != no_column ? column : 0;
  }
};

/// Adds smoothing and the entropy's gradient. One team for each slice of each row.
struct RewriteKernel {
  using Narrowed = Variant<bfloat16, feature::linear | feature::no_teacher | feature::smoothing |
                                         feature::entropy | feature::rare |
                                         feature::row_temperatures | feature::chosen>;
  using Columns = Slice<bfloat16>;

  ExponentialsJob job;
  Tiling tiling;

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const int row = team.league_rank() / tiling.slices;
    const Block block = Narrowed::narrow(job.block).for_row(row);
    const RowTask task = block.tasks[row];
    if (task.skipped()) return;
    const Statistics<float> statistics = job.memory.statistics[row].load(block.spec);
    const RowGradient gradient = block.gradient_of(task, statistics);
    const StoredRow stored(block.spec, gradient, statistics, job.references[row]);
    Columns(block, tiling, row, team.league_rank() % tiling.slices)
        .template transform<gradient_batch<Narrowed>>(
            team, [&](const Chunk<Columns::Lanes>& chunk)
                      KLOSS_LAMBDA_INLINE { return stored.gradient(chunk); });
  }
};

/// Whether only a row's chosen columns have a gradient, which no factor of 0 could carry.
KLOSS_INLINE bool is_only_chosen(const RowTask& task, const RowGradient& gradient) {
  return task.chosen.bound != 0 && gradient.exp_factor() == 0;
}

/// Writes zeros over such rows. One team for each row.
struct ClearKernel {
  static constexpr int width = wide_bytes / sizeof(bfloat16);

  ExponentialsJob job;

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const int row = team.league_rank();
    const Block block = job.block.for_row(row);
    const RowTask task = block.tasks[row];
    if (task.skipped()) return;
    const Statistics<float> statistics = job.memory.statistics[row].load(block.spec);
    if (!is_only_chosen(task, block.gradient_of(task, statistics))) return;
    for (int i = team.team_rank() * width; i < block.columns; i += team.team_size() * width)
      store_wide(block.gradient.at(row, i), Stored<bfloat16, width>{});
  }
};

/// Each row's factor, and the label's column, which is made from its logit.
struct FactorKernel {
  ExponentialsJob job;

  KLOSS_INLINE void operator()(std::int64_t row) const {
    const Block& block = job.block;
    const RowTask task = block.tasks[row];
    job.factors[row] = 0;
    if (task.label.column == dropped_row) return;
    if (!task.has_gradient(*block.denominators) || !finish(row, task)) {
      job.memory.state->out_of_range = true;
    }
  }

  KLOSS_INLINE bool finish(std::int64_t row, const RowTask& task) const {
    const Block block = job.block.for_row(row);
    const Statistics<float> statistics = job.memory.statistics[row].load(block.spec);
    const RowGradient gradient = block.gradient_of(task, statistics);
    const StoredRow stored(block.spec, gradient, statistics, job.references[row]);
    const float factor = job.factors[row] =
        job.rewrites || is_only_chosen(task, gradient) ? 1 : stored.factor();
    if (!stored.in_range(factor) || !(statistics.student_sum > 0)) return false;
    if (task.chosen.bound != 0 && !StoredRow::is_storable(task.chosen.bound / factor)) return false;

    if (task.label.column < block.first_column || task.label.column >= job.end_column) return true;
    const float value = gradient.at_column(statistics.label_logit, task.label.column, task.label);
    const float unscaled = value == 0 ? 0 : value / factor;
    if (const int column = block.label_column(task); column != no_column)
      *reinterpret_cast<bfloat16*>(block.gradient.at(row, column)) = narrow<bfloat16>(unscaled);
    return StoredRow::is_storable(unscaled);
  }
};

}  // namespace kloss::detail
