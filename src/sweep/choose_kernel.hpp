#pragma once

#include <bit>

#include "lanes/reducer.hpp"
#include "lanes/small_teams.hpp"
#include "lanes/wide.hpp"
#include "sweep/chosen_jobs.hpp"

namespace kloss::detail {

/// One team for each row.
struct ChooseKernel {
  /// Of a row's ids.
  struct Sums {
    double upstream = 0;
    int count = 0;  ///< without the padding
    float teacher_max = -FLT_MAX;
    int first_bad = no_column;     ///< by its place
    int first_repeat = no_column;  ///< by its column
    std::uint32_t digest = 0;

    static KLOSS_INLINE Sums identity() { return {}; }
    static KLOSS_INLINE void join(Sums& into, const Sums& part) {
      into.upstream += part.upstream;
      into.count += part.count;
      into.teacher_max = Greatest{}(into.teacher_max, part.teacher_max);
      into.first_bad = Least{}(into.first_bad, part.first_bad);
      into.first_repeat = Least{}(into.first_repeat, part.first_repeat);
      into.digest += part.digest;
    }
  };

  ChooseJob job;
  int key_count = static_cast<int>(std::bit_ceil(static_cast<unsigned>(job.call.count)));

  int scratch_bytes() const { return key_count * static_cast<int>(sizeof(SortKey)); }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const ChosenCall& call = job.call;
    const std::int64_t row = team.league_rank();
    const Vector ids = call.ids.row(row);
    SortKey* const keys = scratch_of<SortKey>(team, key_count);
    for (int slot = team.team_rank(); slot < key_count; slot += team.team_size()) {
      const std::int64_t id = slot < call.count ? ids.integer(slot) : padding_id;
      const bool inside = id >= 0 && id < call.vocab_size;
      keys[slot] = sort_key(inside ? static_cast<int>(id) : no_column, slot);
    }
    sort_in_team(team, keys, key_count);

    int* const columns = job.memory.columns + row * (call.count + 1);
    const bool teaches = call.teacher_log_probs.data != nullptr;
    Sums sums;
    const auto add = [&](int entry, Sums& part) {
      const auto column = static_cast<int>(major_of(keys[entry]));
      const auto slot = static_cast<int>(minor_of(keys[entry]));
      columns[entry] = column;
      job.memory.slots[row * call.count + entry] = static_cast<std::uint16_t>(slot);
      Sums one;
      if (column == no_column) {
        if (ids.integer(slot) != padding_id) one.first_bad = slot;
      } else {
        one.count = 1;
        if (call.upstream.data != nullptr) one.upstream = element(call.upstream, row, slot);
        if (teaches) one.teacher_max = element(call.teacher_log_probs, row, slot);
        if (teaches && entry > 0 && major_of(keys[entry - 1]) == major_of(keys[entry]))
          one.first_repeat = column;
        one.digest = Digests::mixed(Digests::mixed(column + 1) +
                                    bit_cast<std::uint32_t>(one.teacher_max + 0));
      }
      Sums::join(part, one);
    };
    reduce_in_team(team, call.count, add, Reducer(sums, Sums{}));
    ListedTeacher teacher{.max = sums.teacher_max, .count = sums.count};
    if (teaches) complete(team, keys, teacher);
    if (team.team_rank() != 0) return;

    columns[call.count] = no_column;
    job.memory.teachers[row] = teacher;
    job.memory.rows[row] = {error_in(team.league_rank(), sums, teacher),
                            static_cast<float>(sums.upstream), call.teacher.early_factors(teacher),
                            sums.digest, teaches && sums.count == 0 && sums.first_bad == no_column};
  }

  template <class Team>
  KLOSS_INLINE void complete(const Team& team, const SortKey* keys, ListedTeacher& teacher) const {
    const ChosenCall& call = job.call;
    double sum = 0;
    const auto add = [&](int entry, double& part) {
      const float log_prob =
          element(call.teacher_log_probs, team.league_rank(), minor_of(keys[entry]));
      part += exp(call.teacher.shifted(teacher, log_prob));
    };
    reduce_in_team(team, teacher.count, add, Kokkos::Sum<double>(sum));
    call.teacher.complete(teacher, sum);
  }

  KLOSS_INLINE DataError error_in(int row, const Sums& sums, const ListedTeacher& teacher) const {
    const ChosenCall& call = job.call;
    if (sums.first_bad != no_column) {
      return {.found = true,
              .cause = DataError::of_id,
              .row = row,
              .index = call.ids.row(row).integer(sums.first_bad),
              .vocab_size = call.vocab_size};
    }
    if (sums.first_repeat != no_column)
      return {.found = true,
              .cause = DataError::of_repeated_id,
              .row = row,
              .index = sums.first_repeat};
    return {call.teacher.exceeds_one(teacher), DataError::of_teacher_mass,
            static_cast<float>(teacher.mass == teacher.mass ? teacher.mass : infinity), row};
  }
};

}  // namespace kloss::detail
