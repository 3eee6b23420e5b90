// The function of token_loss, which runs between the statistics and the gradient of a group of
// rows.
#pragma once

#include <functional>

#include "backend/backend.hpp"
#include "rows/finish.hpp"

namespace kloss::detail {

/// What the function returned for some of the caller's rows. Absent vectors count as 0.
struct RowLossVectors {
  Vector loss;
  Terms<Vector> gradient;  ///< of each row's loss, by each of its terms
};

/// Puts those results into the rows' tasks, with the row weights and the denominator applied.
struct RowLossesJob {
  static constexpr const char* label = "kloss::row_losses";

  RowLossVectors results;
  std::int64_t first;  ///< the caller's row that index 0 of the results belongs to
  RowMemory memory;

  std::int64_t count() const { return memory.rows; }

  KLOSS_INLINE void operator()(std::int64_t row) const {
    RowTask& task = memory.tasks[row];
    const auto read = [&](const Vector& values) {
      return values ? values.as<float>(task.number - first) : 0;
    };
    const auto factor = weighted(static_cast<float>(memory.state->denominators.per_row()),
                                 task.weight * task.upstream);
    task.function_loss = read(results.loss);
    for_each_term(
        [&](float& upstream, const Vector& gradient) {
          upstream = gradient ? weighted(factor, read(gradient)) : 0;
        },
        task.term_upstream, results.gradient);
  }
};

/// Reports that the function mixes rows, if `*mixed` is set. Python sets it by comparing the
/// blocks' results with those of all rows at once.
struct MixedRowsJob {
  static constexpr const char* label = "kloss::mixed_rows";

  const bool* mixed;
  DataError* report;

  static std::int64_t count() { return 1; }

  KLOSS_INLINE void operator()(std::int64_t /*index*/) const {
    DataError{*mixed, DataError::of_mixed_rows}.report_to(report);
  }
};

class RowFunction {
 public:
  using Call = std::function<RowLossVectors(const Range& callers_rows)>;

  RowFunction(const Backend& backend, const FinishJob& finish, Call call)
      : backend_(backend), finish_(finish), call_(std::move(call)) {
    finish_.loss = {};
    finish_.reduced = {};
  }

  /// Writes the per-row outputs of these rows, and the count of all rows.
  void write_terms(const RowMemory& rows) const {
    FinishJob job = finish_;
    job.memory = rows;
    launch(backend_, job);
  }

  /// Takes rows that have their statistics, and readies them for the gradient. `callers_rows`
  /// includes them all. Returns whether the entropy has a gradient.
  bool run(const RowMemory& rows, const Range& callers_rows) const {
    write_terms(rows);
    const RowLossVectors results = call_(callers_rows);
    launch(backend_, RowLossesJob{results, callers_rows.first, rows});
    return static_cast<bool>(results.gradient.entropy);
  }

 private:
  const Backend& backend_;
  FinishJob finish_;
  Call call_;
};

}  // namespace kloss::detail
