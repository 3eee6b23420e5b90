// The first kernel of a call. It reads the caller's per-row arrays into tasks, checks them, and
// computes the denominators.
#pragma once

#include "rows/peers.hpp"

namespace kloss::detail {

/// What a row's ids, and the values given at them, add to its task.
struct ChosenRow {
  DataError error;
  float upstream;  ///< the sum of the gradients by its log-probabilities
  UnchosenFactors unchosen;
  std::uint32_t digest;  ///< of the ids and the teacher's values
  bool lacks_teacher;    ///< a top-k teacher lists no id, so the row is ignored
  int classes = 0;       ///< as in ChosenResults
};

struct PrepareJob {
  static constexpr const char* label = "kloss::prepare";
  static constexpr bool chainable = true;

  struct Sums {
    RowCounts counts;
    float largest_class_weight = 0;  ///< among the finite ones that enter a sum
    int first_bad_row = no_column;
    Digests digests{};

    static KLOSS_INLINE Sums identity() { return {}; }
    static KLOSS_INLINE void join(Sums& into, const Sums& part) {
      into.counts.add(part.counts);
      into.largest_class_weight = Greatest{}(into.largest_class_weight, part.largest_class_weight);
      into.first_bad_row = Least{}(into.first_bad_row, part.first_bad_row);
      into.digests.join(part.digests);
    }
  };

  RowReduction reduction;
  Vector labels;
  Vector mask;
  Number row_weights;
  Number student_temperatures;
  Number teacher_temperatures;
  const float* class_weights = nullptr;
  bool smoothed = false;
  std::int64_t ignore_index = 0;
  std::int64_t vocab_size = 0;
  Number upstream;
  Terms<Vector> term_upstream;
  bool tells_shards = false;  ///< an error is reported only after the shards' all-gather
  std::uint32_t options_digest = 0;
  Mailbox mailbox;  ///< blanked here, which saves a launch
  const ChosenRow* chosen = nullptr;
  PeerMessage* peer_message = nullptr;  ///< if given, a PeersJob reports any error
  const int* order = nullptr;           ///< if given, the caller's row for each task
  RowMemory memory;

  TeamGrid teams() const { return RowMemory::teams(memory.rows); }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    for (std::int64_t i = team.league_rank() * team.team_size() + team.team_rank();
         i < mailbox.count; i += team.league_size() * team.team_size()) {
      mailbox.words[i] = blank_word;
    }
    const float largest_weight = smoothed && class_weights ? largest_in_share(team) : 0;
    Sums sums;
    const auto add = [&](std::int64_t row, Sums& part) {
      note_class_weight(largest_weight, part.largest_class_weight);
      memory.tasks[row] = read(order != nullptr ? order[row] : row, part);
      for (int i = 0; i < mailbox.row_words; ++i) memory.statistics[row].words[i] = blank_word;
    };
    if (!memory.sum_over_rows(team, sums, add)) return;

    memory.state->denominators = reduction.denominators(sums.counts);
    const int row = sums.first_bad_row;
    const DataError error = row == no_column ? check_class_weights(sums.largest_class_weight)
                                             : error_in(row, inputs_of(row));
    if (peer_message != nullptr) *peer_message = {error, sums.counts};
    if (peer_message == nullptr && !tells_shards) error.report_to(memory.report);
    sums.digests.words[Digests::options] = options_digest;
    sums.digests.add(Digests::factors, -1, static_cast<float>(reduction.divisor.at(0)));
    memory.state->latest = {error, sums.digests};
  }

  /// The values of one row that may be bad data.
  struct Inputs {
    std::int64_t label;
    double mask;
    Temperatures temperatures;

    /// A mask may hold any whole number from 0, such as the number of a packed sequence.
    KLOSS_INLINE bool has_valid_mask() const {
      return mask >= 0 && mask < infinity && mask == floor(mask);
    }
  };

  KLOSS_INLINE Inputs inputs_of(std::int64_t row) const {
    return {labels ? labels.integer(row) : 0,
            mask ? mask.real(row) : 1,
            {static_cast<float>(student_temperatures.at(row)),
             static_cast<float>(teacher_temperatures.at(row))}};
  }

  KLOSS_INLINE bool is_ignored(std::int64_t row, const Inputs& given) const {
    return given.has_valid_mask() && (given.mask == 0 || (labels && given.label == ignore_index) ||
                                      (chosen != nullptr && chosen[row].lacks_teacher));
  }

  KLOSS_INLINE DataError error_in(int row, const Inputs& given) const {
    const auto usable = [](float value) { return value >= least_scale && value <= most_scale; };
    const auto [student, teacher] = given.temperatures;
    if (!given.has_valid_mask())
      return {true, DataError::of_mask, static_cast<float>(given.mask), row};
    if (!usable(student)) return {true, DataError::of_student_temperature, student, row};
    if (!usable(teacher)) return {true, DataError::of_teacher_temperature, teacher, row};
    if (chosen != nullptr && chosen[row].error.found) return chosen[row].error;
    return {.found = given.label < 0 || given.label >= vocab_size,
            .cause = DataError::of_label,
            .row = row,
            .index = given.label,
            .vocab_size = vocab_size};
  }

  KLOSS_INLINE RowTask read(std::int64_t row, Sums& sums) const {
    RowTask task{.label = {no_column, 1},
                 .weight = static_cast<float>(row_weights.at(row)),
                 .upstream = static_cast<float>(upstream.at(row)),
                 .temperatures = {1, 1},
                 .number = static_cast<int>(row)};
    for_each_term(
        [&](float& value, const Vector& given) { value = given ? given.as<float>(row) : 0; },
        task.term_upstream, term_upstream);
    if (chosen != nullptr) {
      // Each log-probability is u - L, so its gradient also flows to L.
      task.term_upstream.log_sum_exp -= chosen[row].upstream;
      task.chosen.unchosen = chosen[row].unchosen;
      task.chosen.classes = chosen[row].classes;
    }

    const Inputs given = inputs_of(row);
    if (is_ignored(row, given)) {
      task.label.column = ignored_row;
      return task;
    }
    if (error_in(task.number, given).found) {
      task.label.column = bad_row;
      sums.first_bad_row = Least{}(sums.first_bad_row, task.number);
    } else {
      task.temperatures = given.temperatures;
      if (labels) task.label.column = static_cast<int>(given.label);
      if (class_weights) task.label.class_weight = class_weights[given.label];
      if (class_weights && reduction.mean)
        note_class_weight(task.label.class_weight, sums.largest_class_weight);
    }
    if (tells_shards) add_digests(task, sums.digests);
    sums.counts.add({1, task.label.class_weight});
    return task;
  }

  /// Shards compare only the rows that count, since an ignored row may hold anything.
  KLOSS_INLINE void add_digests(const RowTask& task, Digests& digests) const {
    digests.add(Digests::labels, task.number, task.label.column);
    if (chosen != nullptr) digests.add(Digests::ids, task.number, chosen[task.number].digest);
    std::uint32_t factors = 0;
    const auto add = [&](float value) {
      factors = Digests::mixed(factors + bit_cast<std::uint32_t>(value + 0));
    };
    add(task.weight);
    add(task.upstream);
    add(task.label.class_weight);
    add(task.temperatures.student);
    add(task.temperatures.teacher);
    for_each_term(add, task.term_upstream);
    digests.add(Digests::factors, task.number, factors);
  }

  static KLOSS_INLINE void note_class_weight(float weight, float& largest) {
    if (fabsf(weight) < infinity) largest = Greatest{}(largest, fabsf(weight));
  }

  /// Smoothing sums all class weights, so each team looks at its share of the vocabulary.
  template <class Team>
  KLOSS_INLINE float largest_in_share(const Team& team) const {
    const std::int64_t first = vocab_size * team.league_rank() / team.league_size();
    const std::int64_t end = vocab_size * (team.league_rank() + 1) / team.league_size();
    return team.greatest(static_cast<int>(end - first), 0, [&](int i, float& largest) {
      note_class_weight(class_weights[first + i], largest);
    });
  }

  /// Class weights out of range make every row bad.
  KLOSS_INLINE DataError check_class_weights(float largest) const {
    if (largest == 0 || (largest >= 1 / most_class_weight && largest <= most_class_weight))
      return {};
    KLOSS_DO_NOT_UNROLL
    for (std::int64_t row = 0; row < memory.rows; ++row) {
      if (!memory.tasks[row].skipped()) memory.tasks[row].label.column = bad_row;
    }
    return {true, DataError::of_class_weights, largest};
  }
};

}  // namespace kloss::detail
