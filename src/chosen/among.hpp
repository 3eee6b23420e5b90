// The kernels of a softmax that is restricted to a row's chosen columns.
#pragma once

#include <bit>

#include "chosen/listed.hpp"
#include "chosen/team_sort.hpp"

namespace kloss::detail {

/// Makes each row's chosen columns from its `among` and its label: sorted, and each once. Only the
/// ids that are not padding are sorted.
struct ListAmongJob {
  static constexpr const char* label = "kloss::list_among";

  struct Given {
    int count = 0;
    int first_bad_slot = no_column;

    static KLOSS_INLINE Given identity() { return {}; }
    static KLOSS_INLINE void join(Given& into, const Given& part) {
      into.count += part.count;
      into.first_bad_slot = Least{}(into.first_bad_slot, part.first_bad_slot);
    }
  };

  struct Distinct {
    int count = 0;
    int below_label = 0;
    std::uint32_t digest = 0;

    static KLOSS_INLINE Distinct identity() { return {}; }
    static KLOSS_INLINE void join(Distinct& into, const Distinct& part) {
      into.count += part.count;
      into.below_label += part.below_label;
      into.digest += part.digest;
    }
  };

  ChosenCall call;
  ChosenMemory memory;
  Vector labels;
  std::int64_t rows;
  int slots = call.count - 1;
  /// A counter, and then the keys.
  int scratch_bytes =
      static_cast<int>((1 + std::bit_ceil(static_cast<unsigned>(slots))) * sizeof(int));

  TeamGrid teams() const { return teams_for_ids(rows, slots, scratch_bytes); }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const std::int64_t row = team.league_rank();
    const Vector ids = call.ids.row(row);
    const int own_label = call.column_of(labels.integer(row));
    auto* const counter = static_cast<int*>(team.take_scratch(scratch_bytes));
    int* const keys = counter + 1;
    if (team.team_rank() == 0) *counter = 0;
    team.team_barrier();
    // The keys are sorted next, so it does not matter in which order they arrive.
    const Given given = team.reduce(slots, Given{}, [&](int slot, Given& part) {
      const std::int64_t id = ids.integer(slot);
      const int column = call.column_of(id);
      const bool is_other = column != no_column && column != own_label;
      if (is_other) keys[team.increment(counter)] = column;
      Given::join(part,
                  {is_other ? 1 : 0, column == no_column && id != padding_id ? slot : no_column});
    });
    int key_count = 1;
    while (key_count < given.count) key_count *= 2;
    for (int i = given.count + team.team_rank(); i < key_count; i += team.team_size())
      keys[i] = no_column;
    sort_in_team(team, keys, key_count);

    const auto is_new = [&](int i) { return i == 0 || keys[i - 1] != keys[i]; };
    const Distinct others = team.reduce(given.count, Distinct{}, [&](int i, Distinct& part) {
      if (is_new(i))
        Distinct::join(part, {1, keys[i] < own_label ? 1 : 0, Digests::mixed(keys[i] + 1)});
    });
    int* const columns = memory.columns + row * (call.count + 1);
    team.rank(given.count, is_new, [&](int i, bool counts, int rank) {
      if (counts) columns[keys[i] < own_label ? rank : rank + 1] = keys[i];
    });
    for (int i = others.count + 1 + team.team_rank(); i <= call.count; i += team.team_size())
      columns[i] = no_column;
    if (team.team_rank() != 0) return;

    columns[others.below_label] = own_label;
    memory.rows[row] = summary(team.league_rank(), given, others);
  }

  // Inside a template, nvcc would drop these designators.
  KLOSS_INLINE ChosenRow summary(int row, const Given& given, const Distinct& others) const {
    ChosenRow result{.digest = others.digest, .classes = others.count + 1};
    if (given.first_bad_slot == no_column) return result;
    result.error = DataError{.found = true,
                             .cause = DataError::of_among,
                             .row = row,
                             .index = call.ids.row(row).integer(given.first_bad_slot),
                             .vocab_size = call.vocab_size};
    return result;
  }
};

/// The first round of each row's chosen columns in a block, as one part.
struct RestrictedRoundJob {
  static constexpr const char* label = "kloss::restricted_round";

  Block block;
  std::uint32_t* words;

  TeamGrid teams() const { return {block.rows, least_team_size}; }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const std::int64_t row = team.league_rank();
    const RowTask& task = block.tasks[row];
    const LossSpec spec = spec_of_row(block.spec, task.temperatures);
    const Range entries = task.skipped() ? Range{} : block.entries_of(task);
    Statistics<float> result = reduce_chosen(team, spec, block, row, entries, [](int) {});
    if (team.team_rank() != 0) return;
    if (!task.skipped() && block.label_column(task) != no_column) {
      const ChosenCursor found = block.chosen.from(task, task.label.column);
      if (found.column == task.label.column)
        result.label_logit =
            block.chosen.logits[row * block.chosen.count + (found.place - block.chosen.of(task))];
    }
    encode(spec, Fields::first_round, result, words + row * word_count(spec, Fields::first_round));
  }
};

/// The gradient at each row's chosen columns in a block, for a softmax that `among` restricts.
struct AmongGradientJob {
  static constexpr const char* label = "kloss::among_gradient";

  Block block;
  RowMemory rows;
  std::int64_t vocab_size;
  float* gradients;  ///< as for a ChosenTermsJob

  TeamGrid teams() const { return {block.rows, least_team_size}; }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const std::int64_t row = team.league_rank();
    const RowTask task = rows.tasks[row];
    if (task.skipped()) return;
    const LossSpec spec = task.own_spec(block.spec, vocab_size);
    const RowGradient gradient = Row(spec, task.label, rows.statistics[row].load(spec))
                                     .gradient(task.factors(*block.denominators));
    const Range entries = block.entries_of(task);
    const float bound = team.greatest(static_cast<int>(entries.count), 0, [&](int i, float& most) {
      const int column = block.chosen.of(task)[entries.first + i];
      const std::int64_t index = row * block.chosen.count + entries.first + i;
      const float value = gradient.at_column(block.chosen.logits[index], column, task.label);
      gradients[index] = value + block.former_gradient(row, column);
      most = Greatest{}(most, fabsf(value));
    });
    team.team_barrier();
    if (team.team_rank() == 0) rows.tasks[row].chosen.bound = bound;
  }
};

}  // namespace kloss::detail
