#pragma once

#include <bit>

#include "chosen/chosen_call.hpp"
#include "chosen/team_sort.hpp"

namespace kloss::detail {

/// Sorts and checks each row's ids, and reduces the values that the caller gives at them. Once they
/// are sorted, repeated ids are adjacent, so summing their gradients needs no atomics.
struct SortIdsJob {
  static constexpr const char* label = "kloss::sort_ids";
  static constexpr bool chainable = true;

  struct Sums {
    double upstream = 0;
    int count = 0;  ///< without the padding
    float teacher_max = -FLT_MAX;
    int first_bad_slot = no_column;
    int first_repeated_id = no_column;
    std::uint32_t digest = 0;

    static KLOSS_INLINE Sums identity() { return {}; }
    static KLOSS_INLINE void join(Sums& into, const Sums& part) {
      into.upstream += part.upstream;
      into.count += part.count;
      into.teacher_max = Greatest{}(into.teacher_max, part.teacher_max);
      into.first_bad_slot = Least{}(into.first_bad_slot, part.first_bad_slot);
      into.first_repeated_id = Least{}(into.first_repeated_id, part.first_repeated_id);
      into.digest += part.digest;
    }
  };

  ChosenCall call;
  ChosenMemory memory;
  std::int64_t rows;
  int key_count = static_cast<int>(std::bit_ceil(static_cast<unsigned>(call.count)));
  int scratch_bytes = key_count * static_cast<int>(sizeof(SortKey));

  TeamGrid teams() const { return teams_for_ids(rows, call.count, scratch_bytes); }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const std::int64_t row = team.league_rank();
    const Vector ids = call.ids.row(row);
    auto* const keys = static_cast<SortKey*>(team.take_scratch(scratch_bytes));
    for (int slot = team.team_rank(); slot < key_count; slot += team.team_size()) {
      const std::int64_t id = slot < call.count ? ids.integer(slot) : padding_id;
      keys[slot] = sort_key(call.column_of(id), slot);
    }
    sort_in_team(team, keys, key_count);

    int* const columns = memory.columns + row * (call.count + 1);
    const bool teaches = call.teacher_log_probs.data != nullptr;
    const Sums sums = team.reduce(call.count, Sums{}, [&](int entry, Sums& part) {
      const auto column = static_cast<int>(major_of(keys[entry]));
      const auto slot = static_cast<int>(minor_of(keys[entry]));
      columns[entry] = column;
      memory.slots[row * call.count + entry] = static_cast<std::uint16_t>(slot);
      Sums one;
      if (column == no_column) {
        if (ids.integer(slot) != padding_id) one.first_bad_slot = slot;
      } else {
        one.count = 1;
        if (call.upstream.data != nullptr) one.upstream = element(call.upstream, row, slot);
        if (teaches) one.teacher_max = element(call.teacher_log_probs, row, slot);
        if (teaches && entry > 0 && major_of(keys[entry - 1]) == major_of(keys[entry]))
          one.first_repeated_id = column;
        one.digest = Digests::mixed(Digests::mixed(column + 1) +
                                    bit_cast<std::uint32_t>(one.teacher_max + 0));
      }
      Sums::join(part, one);
    });
    ListedTeacher teacher{.max = sums.teacher_max, .count = sums.count};
    if (teaches) {
      double sum = 0;
      team.sum(teacher.count, sum, [&](int entry, double& part) {
        const float log_prob = element(call.teacher_log_probs, row, minor_of(keys[entry]));
        part += exp(call.teacher.shifted(teacher, log_prob));
      });
      call.teacher.complete(teacher, sum);
    }
    if (team.team_rank() != 0) return;

    columns[call.count] = no_column;
    memory.teachers[row] = teacher;
    memory.rows[row] = {error_in(team.league_rank(), sums, teacher),
                        static_cast<float>(sums.upstream), call.teacher.early_factors(teacher),
                        sums.digest,
                        teaches && sums.count == 0 && sums.first_bad_slot == no_column};
  }

  KLOSS_INLINE DataError error_in(int row, const Sums& sums, const ListedTeacher& teacher) const {
    DataError error{.found = true, .row = row, .vocab_size = call.vocab_size};
    if (sums.first_bad_slot != no_column) {
      error.cause = DataError::of_id;
      error.index = call.ids.row(row).integer(sums.first_bad_slot);
    } else if (sums.first_repeated_id != no_column) {
      error.cause = DataError::of_repeated_id;
      error.index = sums.first_repeated_id;
    } else {
      error.found = call.teacher.exceeds_one(teacher);
      error.cause = DataError::of_teacher_mass;
      error.value = static_cast<float>(teacher.mass == teacher.mass ? teacher.mass : infinity);
    }
    return error;
  }
};

}  // namespace kloss::detail
