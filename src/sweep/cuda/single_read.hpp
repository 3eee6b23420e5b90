// The single-read schedule, tuned for CUDA: one team for each slice of each row. A team keeps its
// slice in shared memory, exchanges statistics with its row's other teams, and writes the gradient.
#pragma once

#include "backend/cuda/chain.hpp"
#include "sweep/cuda/lookahead.hpp"
#include "sweep/cuda/staged_slice.hpp"
#include "sweep/pass.hpp"

namespace kloss::detail {

template <class Variant>
struct SingleReadJob {
  static constexpr const char* label = "kloss::single_read";
  static constexpr int teams_per_multiprocessor = single_read_teams;
  using Columns = StagedSlice<Variant>;

  Block general;
  Pass pass;
  Slicing slicing{general, pass.plan.slice_bytes};
  Lookahead lookahead{slicing, pass.plan.bytes_ahead};

  TeamGrid teams() const {
    return {general.rows * slicing.slices, slicing.team_size(), slicing.bytes()};
  }

  /// No earlier team prefetches the first rows, so their own teams do, while `prepare` runs.
  KLOSS_DEVICE_INLINE void warm_up(const CudaMember& member) const {
    const int number = member.league_rank();
    if (member.team_rank() > 0 || number >= lookahead.rows * slicing.slices) return;
    Lookahead::prefetch_slice(Variant::narrow(general), slicing, number / slicing.slices,
                              number % slicing.slices);
  }

  KLOSS_DEVICE_INLINE void operator()(const CudaMember& member) const {
    CudaTeam team;
    const TeamCopies copies;
    // A row's teams wait for one another, and CUDA may start teams in any order. So each team draws
    // its slice from a counter: every earlier slice then has a running team, and only the latest
    // row can lack some, until earlier rows' teams end. The counter starts blank, at -1.
    const int number =
        slicing.slices > 1 ? static_cast<int>(team.draw(pass.words) + 1) : member.league_rank();
    const int row = number / slicing.slices;
    const int index = number % slicing.slices;
    const Block block = Variant::narrow(general).for_row(row);
    read_once(team, copies, block, Columns(team, block, slicing, row, index), row, index);
  }

  KLOSS_DEVICE_INLINE void read_once(CudaTeam& team, const TeamCopies& copies, const Block& block,
                                     const Columns& slice, int row, int index) const {
    const LossSpec& spec = block.spec;
    const RowTask task = block.tasks[row];
    if (task.skipped()) return slice.write_zeros();
    slice.start_loading(copies);
    std::uint32_t* mailbox =
        pass.words + 1 + std::int64_t{row} * slicing.slices * word_count(spec, Fields::all);
    lookahead.run(block, slicing, row, index, mailbox);
    const RowFactors factors = block.factors(task);
    const bool no_gradient = block.denominators->no_gradient;
    const auto chosen = slice.chosen(task);
    const Statistics<float> bounds = slice.bounds_of_distances();
    copies.finish();

    Statistics<float> statistics = slice.first_round(task, chosen, bounds);
    exchange(team, spec, Fields::first_round, mailbox, index, statistics);
    statistics = whole_row(spec, statistics, task.label.column, block.chosen.listed + row);
    if (spec.second_round) {
      slice.second_round(statistics);
      mailbox += slicing.slices * word_count(spec, Fields::first_round);
      exchange(team, spec, Fields::second_round, mailbox, index, statistics);
    }
    if (index == 0 && CudaTeam::rank() == 0) pass.rows[row].post(spec, statistics);

    // All of the row's teams have loaded their slices by now, so the gradient may overwrite the
    // row.
    if (no_gradient) return slice.write_zeros();
    slice.write_gradient(Row(spec, task.label, statistics).gradient(factors),
                         block.label_column(task));
  }

  /// Turns one round of the slice's statistics into the row's. One warp polls every slice's words,
  /// and all of a row's teams merge them in the same order. A word has arrived when it is no longer
  /// blank, so no fence is needed.
  KLOSS_DEVICE_INLINE void exchange(CudaTeam& team, const LossSpec& spec, Fields round,
                                    volatile std::uint32_t* mailbox, int index,
                                    Statistics<float>& statistics) const {
    if (slicing.slices == 1) return;
    if (CudaTeam::rank() < CudaTeam::warp_size) {
      const int words = word_count(spec, round);
      if (CudaTeam::rank() == 0) encode(spec, round, statistics, mailbox + index * words);
      Statistics<float> part = empty_statistics<float>(spec);
      KLOSS_DO_NOT_UNROLL
      for (int sibling = CudaTeam::rank(); sibling < slicing.slices;
           sibling += CudaTeam::warp_size) {
        Statistics<float> next = part;
        while (!decode(spec, round, mailbox + sibling * words, next)) {
        }
        if (sibling != CudaTeam::rank()) Merge<float>{spec, round}.join(next, part);
        part = next;
      }
      if (round == Fields::first_round) {
        copy_fields(spec, Fields::maxima, statistics, part);
        CudaTeam::fold_warp(fields_of(spec, Fields::maxima, statistics));
        rescale_sums(spec, statistics, part);
      }
      CudaTeam::fold_warp(fields_of(spec, sums_of(round), part));
      copy_fields(spec, sums_of(round), statistics, part);
    }
    team.broadcast(fields_of(spec, round, statistics));
  }
};

}  // namespace kloss::detail
