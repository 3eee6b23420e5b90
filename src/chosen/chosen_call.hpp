// The arguments and the memory for a few columns of each row: the caller's ids, or a top-k.
#pragma once

#include "rows/prepare.hpp"
#include "terms/top_k_teacher.hpp"

namespace kloss::detail {

/// The caller's arrays. Those that a call lacks are null.
struct ChosenCall {
  int count = 0;  ///< of each row's ids; with `among`, one more for the label
  Matrix ids;     ///< or `among`
  Matrix teacher_log_probs;
  Matrix upstream;
  Matrix log_probs;
  TopKTeacher teacher;
  std::int64_t vocab_size = 0;

  int top_count = 0;
  Matrix top_ids;
  Matrix top_log_probs;

  bool is_among = false;
  /// Whether the softmax runs over the chosen columns alone. That is so with `among`, and if
  /// nothing is asked for but a divergence whose tail is `renormalize`.
  bool restricts = false;

  /// `no_column` for padding, and for a bad id.
  KLOSS_INLINE int column_of(std::int64_t id) const {
    return id >= 0 && id < vocab_size ? static_cast<int>(id) : no_column;
  }
};

/// Each row's ids in rising order, indexed by the caller's rows. An *entry* is an index into the
/// sorted ids, and a *slot* is an index into the ids as the caller gave them.
struct ChosenMemory {
  int* columns;          ///< as in ChosenColumns
  std::uint16_t* slots;  ///< [rows, count]: each entry's slot
  ChosenRow* rows;
  ListedTeacher* teachers;
};

/// One team for each row. Each thread's set-up costs as much as a few ids do, so few ids get a
/// small team.
inline TeamGrid teams_for_ids(std::int64_t rows, int ids, int scratch_bytes = 0) {
  return {rows, ids <= 256 ? least_team_size : most_team_size, scratch_bytes};
}

}  // namespace kloss::detail
