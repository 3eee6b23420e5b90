// The portable schedule: plain Kokkos, with one team for each slice of each row.
#pragma once

#include "backend/reducer.hpp"
#include "backend/team_grid.hpp"
#include "rows/slice.hpp"
#include "sweep/pass.hpp"

namespace kloss::detail {

/// One round of each slice's statistics.
template <class Space, class Variant>
struct StatisticsKernel {
  using Team = typename Kokkos::TeamPolicy<Space>::member_type;
  using Columns = Slice<typename Variant::Student>;
  /// On the host, one thread may sum a whole slice, which would be inaccurate in float.
  using Sum = std::conditional_t<is_host<Space>, double, float>;
  static constexpr const char* label = "kloss::statistics";
  static constexpr int batch = Variant::chunks_per_batch;
  /// The most teams that avoid register spills, which cost more than fewer teams do.
  static constexpr int teams_per_multiprocessor = Variant::is_minimal ? 8 : 5;
  /// Each join of two threads rescales their sums, so a thread should have this many columns.
  static constexpr int least_columns_per_thread = 160;

  Block general;
  Slicing slicing;
  Pass pass;

  static int team_size(const Slicing& slicing) {
    int size = most_team_size;
    while (size > least_team_size && slicing.columns < size * least_columns_per_thread) size /= 2;
    return size;
  }

  KLOSS_INLINE void operator()(const Team& team) const {
    const int row = team.league_rank() / slicing.slices;
    const Block block = Variant::narrow(general).for_row(row);
    const int index = team.league_rank() % slicing.slices;
    reduce_and_post(team, block, Columns(block, slicing, row, index), row, index, NoVisit{});
  }

  struct NoVisit {
    KLOSS_INLINE NoVisit operator()(float /*maximum*/) const { return {}; }
    KLOSS_INLINE void operator()(int /*offset*/,
                                 const Shifted<typename Columns::Lanes>& /*chunk*/) const {}
  };

  /// Encodes the slice's statistics in the pass's words, and gives them to every thread.
  /// `visitor(maximum)(offset, shifted)` sees each chunk, and the student's maximum that it is
  /// shifted by.
  template <class Visitor>
  KLOSS_INLINE Statistics<float> reduce_and_post(const Team& team, const Block& block,
                                                 const Columns& slice, int row, int index,
                                                 Visitor visitor) const {
    const LossSpec& spec = block.spec;
    const RowTask& task = block.tasks[row];
    const Fields round = spec.second_round ? pass.round() : Fields::first_round;

    Statistics<float> result = empty_statistics<float>(spec);
    if (!task.skipped()) {
      Statistics<float> at_label;
      if (const int column = block.label_column(task); slice.holds(column))
        block.read_label(row, column, at_label);
      if (round == Fields::first_round) {
        result =
            reduce<Fields::first_round>(team, spec, slice, result, slice.set_aside(task), visitor);
      } else {
        result =
            reduce<Fields::second_round>(team, spec, slice, pass.rows[row].load(spec), {}, visitor);
      }
      result.label_logit = at_label.label_logit;
      result.teacher_label_logit = at_label.teacher_label_logit;
    }
    Kokkos::single(Kokkos::PerTeam(team), [&]() KLOSS_LAMBDA_INLINE {
      encode(spec, round, result,
             pass.words + (index * block.rows + row) * word_count(spec, round));
    });
    return result;
  }

  /// The online softmax. In the second round, `known` holds the whole row's first round.
  template <Fields kRound, class Visitor>
  static KLOSS_INLINE Statistics<float> reduce(const Team& team, const LossSpec& spec,
                                               const Columns& slice, Statistics<float> known,
                                               const SetAside& set_aside, Visitor visitor) {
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
      // A batch is summed by itself, or small terms would be lost in the long running sum.
      Statistics<float> sums;
      const auto visit = visitor(maxima.student_max);
      KLOSS_UNROLL
      for (int k = 0; k < batch; ++k)
        visit((i + k * batches) * Columns::width, accumulator.add(chunks[k], sums));
      join_fields(spec, sums_of(kRound), running, sums);
    }
    // This reduction has one index for each thread. If the loop above were its body, nvcc would not
    // inline it. No option would then be a constant, and the kernel would be ten times slower.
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
  static constexpr const char* label = "kloss::gradient";
  /// With larger batches, memory turns from reading to writing less often.
  static constexpr int batch = Variant::chunks_per_batch * (Variant::is_minimal ? 2 : 1);
  static constexpr int teams_per_multiprocessor = 5;

  Block general;
  Slicing slicing;
  Pass pass;

  static int team_size(const Slicing& slicing) { return slicing.team_size(); }

  KLOSS_INLINE void operator()(const Team& team) const {
    // Backwards, because the rows that the statistics read last are still in the cache.
    const int number = team.league_size() - 1 - team.league_rank();
    const int row = number / slicing.slices;
    const Block block = Variant::narrow(general).for_row(row);
    const Columns slice(block, slicing, row, number % slicing.slices);
    const RowTask task = block.tasks[row];
    const Statistics<float> statistics = pass.rows[row].load(block.spec);
    const RowFactors factors = block.factors(task);
    if (!task.has_gradient(*block.denominators)) {
      if (!block.accumulate) slice.fill_with_zeros(team);
      return;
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
