// The portable schedule: plain Kokkos, with one team for each slice of each row.
#pragma once

#include "lanes/launch.hpp"
#include "lanes/reducer.hpp"
#include "sweep/schedule.hpp"
#include "sweep/slice.hpp"
#include "terms/row.hpp"

namespace kloss::detail {

/// One round of each slice's statistics.
template <class Space, class Variant>
struct StatisticsKernel {
  using Team = typename Kokkos::TeamPolicy<Space>::member_type;
  using Columns = Slice<typename Variant::Student>;
  /// A host team may be one thread, whose sum is too long for a float.
  using Sum = std::conditional_t<is_host<Space>, double, float>;
  static constexpr int batch = statistics_batch<Variant>;
  static constexpr int teams = Variant::is_lean ? lean_statistics_teams : portable_teams;

  Block general;
  Tiling tiling;
  Pass pass;

  KLOSS_INLINE void operator()(const Team& team) const {
    const int row = team.league_rank() / tiling.slices;
    const Block block = Variant::narrow(general).for_row(row);
    const LossSpec& spec = block.spec;
    const int index = team.league_rank() % tiling.slices;
    const Columns slice(block, tiling, row, index);
    const RowTask& task = block.tasks[row];
    const Fields round = spec.second_round ? pass.round() : Fields::first_round;

    Statistics<float> result = empty_statistics<float>(spec);
    if (!task.skipped()) {
      Statistics<float> at_label;
      if (const int label = block.label_column(task); slice.holds(label))
        block.read_label(row, label, at_label);
      if (round == Fields::first_round) {
        result = reduce<Fields::first_round>(team, spec, slice, result, slice.set_aside(task));
      } else {
        result = reduce<Fields::second_round>(team, spec, slice, pass.rows[row].load(spec), {});
      }
      result.label_logit = at_label.label_logit;
      result.teacher_label_logit = at_label.teacher_label_logit;
    }
    Kokkos::single(Kokkos::PerTeam(team), [&]() KLOSS_LAMBDA_INLINE {
      encode(spec, round, result,
             pass.words + (index * block.rows + row) * word_count(spec, round));
    });
  }

  /// The online softmax. In the second round, `known` holds the whole row's first.
  template <Fields kRound>
  static KLOSS_INLINE Statistics<float> reduce(const Team& team, const LossSpec& spec,
                                               const Columns& slice, Statistics<float> known,
                                               const SetAside& set_aside) {
    const int batches = Greatest{}(0, divide_up(slice.length(), batch * Columns::width));
    const Merge<Sum> merge{spec, kRound};
    Statistics<Sum> running = merge.identity();
    for (int i = team.team_rank(); i < batches; i += team.team_size()) {
      Chunk<typename Columns::Lanes> chunks[batch]{};
      slice.load(i * Columns::width, batches * Columns::width, chunks);
      if constexpr (kRound == Fields::first_round) {
        SetAside rising = set_aside;
        KLOSS_UNROLL
        for (int k = 0; k < batch; ++k) rising.remove_from(chunks[k]);
      }
      const Statistics<float> maxima =
          kRound == Fields::first_round ? raise_maxima(spec, chunks, running) : known;
      const Accumulator accumulator(spec, kRound, maxima);
      // Added one by one to a long sum, small terms would vanish.
      Statistics<float> sums;
      KLOSS_UNROLL
      for (int k = 0; k < batch; ++k) accumulator.add(chunks[k], sums);
      join_fields(spec, sums_of(kRound), running, sums);
    }
    // One index for each thread. With the loop above as its body, this is too large for nvcc to
    // inline; no option is then a constant, and the kernel is ten times slower.
    Statistics<Sum> total;
    Kokkos::parallel_reduce(
        Kokkos::TeamThreadRange(team, team.team_size()),
        [&](int /*thread*/, Statistics<Sum>& part) { part = running; }, Reducer(total, merge));
    copy_fields(spec, kRound, known, total);
    return known;
  }
};

/// Each slice's gradient, from its row's statistics.
template <class Space, class Variant>
struct GradientKernel {
  using Team = typename Kokkos::TeamPolicy<Space>::member_type;
  using Columns = Slice<typename Variant::Student>;
  static constexpr int batch = gradient_batch<Variant>;
  static constexpr int teams = portable_teams;

  Block general;
  Tiling tiling;
  Pass pass;

  KLOSS_INLINE void operator()(const Team& team) const {
    // Backwards, because the rows that the statistics read last are still in the cache.
    const int number = team.league_size() - 1 - team.league_rank();
    const int row = number / tiling.slices;
    const Block block = Variant::narrow(general).for_row(row);
    const Columns slice(block, tiling, row, number % tiling.slices);
    const RowTask task = block.tasks[row];
    const Statistics<float> statistics = pass.rows[row].load(block.spec);
    const RowFactors factors = block.factors(task);
    if (!task.has_gradient(*block.denominators)) {
      if (block.accumulate) return;
      const int chunks = Greatest{}(0, slice.length() / Columns::width);
      return Kokkos::parallel_for(Kokkos::TeamThreadRange(team, chunks),
                                  [&](int i) { slice.store(i * Columns::width, 0); });
    }

    const RowGradient gradient = Row(block.spec, task.label, statistics).gradient(factors);
    slice.template transform<batch>(team,
                                    [&](Chunk<typename Columns::Lanes> chunk) KLOSS_LAMBDA_INLINE {
                                      chunk.label_lane = task.label.column - chunk.column;
                                      return gradient.at(chunk);
                                    });
  }
};

}  // namespace kloss::detail
