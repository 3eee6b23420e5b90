// The memory that a call keeps for each row, and the sum over rows.
#pragma once

#include "backend/team_grid.hpp"
#include "rows/block.hpp"
#include "rows/data_error.hpp"

namespace kloss::detail {

/// The inverse of the gradient's scale, beside the other scalars that cuBLAS must then read from
/// device memory too.
struct Unscale {
  float factor;
  float zero;
  float one;
};

/// What a context keeps, outside the workspace, where its kernels run. It starts as zeros.
struct SharedState {
  Denominators denominators;
  Unscale unscale;
  float unusable_factor;           ///< an upstream gradient that no GEMM may apply, or else 1
  CallSummary latest;              ///< of this rank's latest call
  unsigned arrivals;               ///< the teams that have summed their rows; 0 between kernels
  bool out_of_range;               ///< the latest rows' stored exponentials cannot be used
  std::int64_t recomputed_blocks;  ///< how often that has happened in this context
};

/// Room for one team's share of a sum over rows.
struct TeamSums {
  alignas(double) char room[64];
};

struct RowMemory {
  /// Fixed, so that the order of a sum over rows does not depend on the number of threads.
  static constexpr int rows_per_team = 128;

  std::int64_t rows = 0;
  RowTask* tasks = nullptr;
  PackedStatistics* statistics = nullptr;
  TeamSums* team_sums = nullptr;
  SharedState* state = nullptr;
  DataError* report = nullptr;  ///< in memory that the host can read at any time

  /// At least one team, since a call without rows still writes its loss.
  static TeamGrid teams(std::int64_t rows) {
    return {rows == 0 ? 1 : divide_up(rows, rows_per_team)};
  }

  RowMemory part(const Range& range) const {
    return {range.count, tasks + range.first, statistics + range.first, team_sums, state, report};
  }

  /// Whether all of a row's gradient is 0. A row that holds NaN is not idle, whatever its factors.
  KLOSS_INLINE bool is_idle(const LossSpec& spec, std::int64_t row) const {
    const RowTask& task = tasks[row];
    if (!task.has_gradient(state->denominators)) return true;
    const RowFactors factors = task.factors(state->denominators);
    bool all_zero = task.chosen.bound == 0 && fabs(task.chosen.divergence) < infinity;
    Terms<float> own = factors;
    own.cross_entropy *= spec.smoothed ? 1 : task.label.class_weight;
    for_each_term([&](float factor) { all_zero &= factor == 0; }, own);
    if (!all_zero) return false;
    const LossSpec of_row = spec_of_row(spec, task.temperatures);
    return Row(of_row, task.label, statistics[row].load(spec)).gradient_bound(factors) == 0;
  }

  /// Reduces `add(row, sums)` over all rows, in a fixed order. Each team reduces its own rows, and
  /// the last team to finish reduces the teams' sums. Returns true in the one thread that then has
  /// the total in `sums`.
  template <class Team, class Sums, class Add>
  KLOSS_INLINE bool sum_over_rows(const Team& team, Sums& sums, Add add) const {
    static_assert(sizeof(Sums) <= sizeof(TeamSums));
    const auto of_team = [&](int number) { return reinterpret_cast<Sums*>(team_sums + number); };
    const std::int64_t first = std::int64_t{team.league_rank()} * rows_per_team;
    const auto own_rows = static_cast<int>(Least{}(std::int64_t{rows_per_team}, rows - first));
    const bool leads = team.team_rank() == 0;
    // One loop body serves both reductions: so short a kernel is bound by fetching its code.
    KLOSS_DO_NOT_UNROLL
    for (bool of_teams = false;; of_teams = true) {
      sums = team.reduce(of_teams ? team.league_size() : own_rows, Sums{}, [&](int i, Sums& part) {
        of_teams ? Sums::join(part, *of_team(i)) : add(first + i, part);
      });
      if (of_teams || team.league_size() == 1) break;

      unsigned arrived = 0;
      if (leads) {
        *of_team(team.league_rank()) = sums;
        team.memory_fence();
        arrived = team.increment(&state->arrivals) + 1;
      }
      team.team_broadcast(arrived, 0);
      if (static_cast<int>(arrived) != team.league_size()) return false;
      team.memory_fence();
    }
    if (leads) state->arrivals = 0;
    return leads;
  }
};

/// Where the teams of a single read post their statistics. It must be blank when they start.
struct Mailbox {
  std::uint32_t* words = nullptr;
  std::int64_t count = 0;
  int row_words = 0;  ///< the words in use in each row's statistics, which `finish` polls
};

}  // namespace kloss::detail
