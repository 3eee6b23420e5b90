// The kernels of the two team schedules: one team for each slice of each row.
#pragma once

#include "sweep/team_schedule.hpp"
#include "sweep/team_slice.hpp"
#include "sweep/variant.hpp"

namespace kloss::detail {

template <class Space, class Variant, Pass::Kind kKind>
struct TeamKernel {
  using Slice = TeamSlice<Space, typename Variant::Student>;

  Block general;
  Tiling tiling;
  Pass pass;

  KLOSS_INLINE void operator()(const typename Team<Space>::Member& member) const {
    Team<Space> team(member);
    const Block block = Variant::narrow(general);
    const int number = choose(team);
    const int row = number / tiling.slices;
    const int index = number % tiling.slices;
    const Slice slice(team, block, tiling, row, index);
    if constexpr (kKind == Pass::single_read) {
      read_once(team, block, slice, row, index);
    } else if constexpr (kKind == Pass::gradient) {
      write_gradient(block, slice, row);
    } else {
      measure(team, block, slice, row, index);
    }
  }

  /// Which slice is this team's.
  KLOSS_INLINE int choose(Team<Space>& team) const {
    // A team that waits for its siblings needs them to run. Teams may start in any order, but with
    // tickets every earlier slice belongs to a running team, so only the last row can be short of
    // teams, and the teams of the rows before it will make room. The counter starts blank, at -1.
    if (kKind == Pass::single_read && tiling.slices > 1) {
      return static_cast<int>(team.draw(pass.words) + 1);
    }
    // The rows that the statistics read last are still in the cache.
    return kKind == Pass::gradient ? team.count() - 1 - team.number() : team.number();
  }

  KLOSS_INLINE void measure(Team<Space>& team, const Block& block, const Slice& slice, int row,
                            int index) const {
    const Plan& plan = block.plan;
    const RowTask& task = block.tasks[row];
    Statistics<float> statistics = empty_statistics<float>(plan);
    if (!task.skipped()) {
      slice.start_loading();
      slice.finish_loading();
      if (plan.has_mixture() && pass.kind == Pass::mixture) {
        statistics = pass.rows[row];
        slice.tally(Fields::mixture, statistics);
      } else {
        statistics = slice.softmax_round(block.label_column(task));
      }
    }
    if (team.rank() != 0) return;
    const std::int64_t part = index * block.rows + row;
    encode(plan, pass.round(), statistics, pass.words + part * word_count(plan, pass.round()));
  }

  KLOSS_INLINE void write_gradient(const Block& block, const Slice& slice, int row) const {
    const RowTask task = block.tasks[row];
    if (task.skipped() || block.denominators->silent) return slice.write_zeros();
    slice.start_loading();
    const RowGradient gradient(block.plan, task.label, pass.rows[row], block.factors(task));
    slice.finish_loading();
    slice.write_gradient(gradient, block.label_column(task));
  }

  KLOSS_INLINE void read_once(Team<Space>& team, const Block& block, const Slice& slice, int row,
                              int index) const {
    const Plan& plan = block.plan;
    const RowTask task = block.tasks[row];
    if (task.skipped()) return slice.write_zeros();
    slice.start_loading();
    const Terms<float> factors = block.factors(task);
    const bool silent = block.denominators->silent;
    slice.finish_loading();

    Statistics<float> statistics = slice.softmax_round(block.label_column(task));
    std::uint32_t* mailbox =
        pass.words + 1 + std::int64_t{row} * tiling.slices * word_count(plan, Fields::all);
    if (plan.has_mixture()) {
      exchange(team, plan, slice, Fields::softmax, mailbox, index, statistics);
      slice.tally(Fields::mixture, statistics);
      mailbox += tiling.slices * word_count(plan, Fields::softmax);
    }
    // The last thread has nothing to fetch in the exchange.
    if (team.rank() == team.size() - 1) prefetch(block, row + tiling.rows_ahead, index);
    if (plan.has_mixture()) {
      exchange(team, plan, slice, Fields::mixture, mailbox, index, statistics);
    } else {
      exchange(team, plan, slice, Fields::softmax, mailbox, index, statistics);
    }
    if (index == 0 && team.rank() == 0) copy_fields(plan, Fields::all, pass.rows[row], statistics);

    // Every sibling has read its slice by now, so the gradient may overwrite any part of the row.
    if (silent) return slice.write_zeros();
    slice.write_gradient(RowGradient(plan, task.label, statistics, factors),
                         block.label_column(task));
  }

  /// Brings a later team's slice into the cache, so that team's scratch waits less for it.
  KLOSS_INLINE void prefetch(const Block& block, int row, int index) const {
    if (row >= block.rows || block.tasks[row].skipped()) return;
    const int first = index * tiling.columns;
    const int count = Least{}(tiling.columns, block.columns - first);
    prefetch_range(block.student.at(row, first), count * size_of(block.student.type));
    if (!block.plan.has_teacher()) return;
    prefetch_range(block.teacher.at(row, first), count * size_of(block.teacher.type));
  }

  /// Turns one round of the slice's statistics into the row's. Thread i fetches slice i's, and all
  /// of a row's teams merge them in the same order. Each word shows by itself that it has arrived,
  /// so no fence is needed.
  KLOSS_INLINE void exchange(Team<Space>& team, const Plan& plan, const Slice& slice, Fields round,
                             volatile std::uint32_t* mailbox, int index,
                             Statistics<float>& statistics) const {
    if (tiling.slices == 1) return;
    const int words = word_count(plan, round);
    Statistics<float> part = empty_statistics<float>(plan);
    if (team.rank() == 0) encode(plan, round, statistics, mailbox + index * words);
    if (team.rank() < tiling.slices) {
      while (!decode(plan, round, mailbox + team.rank() * words, part)) {
      }
    }
    if (round == Fields::softmax) {
      copy_fields(plan, Fields::peaks, statistics, part);
      slice.fold(Fields::peaks, statistics);
      rebase(plan, statistics, part);
    }
    slice.fold(sums_of(round), part);
    copy_fields(plan, sums_of(round), statistics, part);
  }
};

template <class Student, class Choices, Pass::Kind kKind, class Space>
void launch_pass(const char* label, const Space& space, const Block& block, const Pass& pass) {
  const Tiling tiling(block);
  Choices::template choose<Student>(block, [&]<class Variant>(Variant) {
    launch_teams<teams_per_multiprocessor>(
        label, space, block.rows * tiling.slices, tiling.team_size(least_team_size, most_team_size),
        tiling.bytes(), TeamKernel<Space, Variant, kKind>{block, tiling, pass});
  });
}

template <class Space, class Student>
void run_team_pass(const Space& space, const Block& block, const Pass& pass) {
  using Choices = std::conditional_t<is_host<Space>, GeneralVariants, CommonVariants>;
  if (pass.kind == Pass::gradient) {
    launch_pass<Student, Choices, Pass::gradient>("kloss::gradient", space, block, pass);
  } else if (pass.kind != Pass::single_read) {
    launch_pass<Student, Choices, Pass::softmax>("kloss::statistics", space, block, pass);
  } else if constexpr (is_cuda<Space>) {
    launch_pass<Student, TunedVariants, Pass::single_read>("kloss::single_read", space, block,
                                                           pass);
  }
}

}  // namespace kloss::detail
