// The single-read schedule, tuned for CUDA: one team for each slice of each row. A team keeps its
// slice in shared memory, exchanges statistics with its row's other teams, and writes the gradient.
#pragma once

#include "sweep/lookahead.hpp"
#include "sweep/schedule.hpp"
#include "sweep/staged_slice.hpp"

namespace kloss::detail {

template <class Variant>
struct SingleReadKernel {
  using Columns = StagedSlice<Variant>;

  Block general;
  Tiling tiling;
  Pass pass;

  /// No team is ahead of the first rows, so these fetch their own while `prepare` runs.
  KLOSS_DEVICE_INLINE void warm_up(const CudaMember& member) const {
    const int number = member.league_rank();
    if (member.team_rank() == 0 && number < tiling.rows_ahead * tiling.slices)
      prefetch_slice(Variant::narrow(general), tiling, number / tiling.slices,
                     number % tiling.slices);
  }

  KLOSS_DEVICE_INLINE void operator()(const CudaMember& member) const {
    CudaTeam team;
    const TeamCopies copies;
    // A team that waits for its siblings needs them to run. Teams may start in any order, but with
    // tickets every earlier slice belongs to a running team, so only the last row can be short of
    // teams, and the teams of the rows before it will make room. The counter starts blank, at -1.
    const int number =
        tiling.slices > 1 ? static_cast<int>(team.draw(pass.words) + 1) : member.league_rank();
    const int row = number / tiling.slices;
    const int index = number % tiling.slices;
    const Block block = Variant::narrow(general).for_row(row);
    read_once(team, copies, block, Columns(team, block, tiling, row, index), row, index);
  }

  KLOSS_DEVICE_INLINE void read_once(CudaTeam& team, const TeamCopies& copies, const Block& block,
                                     const Columns& slice, int row, int index) const {
    const LossSpec& spec = block.spec;
    const RowTask task = block.tasks[row];
    if (task.skipped()) return slice.write_zeros();
    slice.start_loading(copies);
    std::uint32_t* mailbox =
        pass.words + 1 + std::int64_t{row} * tiling.slices * word_count(spec, Fields::all);
    look_ahead(block, tiling, row, index, mailbox);
    const RowFactors factors = block.factors(task);
    const bool no_gradient = block.denominators->no_gradient;
    const auto chosen = slice.chosen(task);
    copies.finish();

    Statistics<float> statistics = slice.first_round(task, chosen);
    exchange(team, spec, Fields::first_round, mailbox, index, statistics);
    statistics = whole_row(spec, statistics, task.label.column, block.chosen.listed + row);
    if (spec.second_round) {
      slice.second_round(statistics);
      mailbox += tiling.slices * word_count(spec, Fields::first_round);
      exchange(team, spec, Fields::second_round, mailbox, index, statistics);
    }
    if (index == 0 && CudaTeam::rank() == 0) pass.rows[row].post(spec, statistics);

    // Every sibling has read its slice by now, so the gradient may overwrite any part of the row.
    if (no_gradient) return slice.write_zeros();
    slice.write_gradient(Row(spec, task.label, statistics).gradient(factors),
                         block.label_column(task));
  }

  /// Turns one round of the slice's statistics into the row's. One warp fetches every slice's, and
  /// all of a row's teams merge them in the same order. Each word shows by itself that it has
  /// arrived, so no fence is needed.
  KLOSS_DEVICE_INLINE void exchange(CudaTeam& team, const LossSpec& spec, Fields round,
                                    volatile std::uint32_t* mailbox, int index,
                                    Statistics<float>& statistics) const {
    if (tiling.slices == 1) return;
    if (CudaTeam::rank() < CudaTeam::warp_size) {
      const int words = word_count(spec, round);
      if (CudaTeam::rank() == 0) encode(spec, round, statistics, mailbox + index * words);
      Statistics<float> part = empty_statistics<float>(spec);
      KLOSS_DO_NOT_UNROLL
      for (int sibling = CudaTeam::rank(); sibling < tiling.slices;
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
