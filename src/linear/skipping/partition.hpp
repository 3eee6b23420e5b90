// The kernels that put a call's live rows first. Each is stable and uses no atomics, so a call's
// rows have the same order every time, and on every rank.
#pragma once

#include "backend/arena.hpp"
#include "rows/live_rows.hpp"
#include "rows/row_memory.hpp"

namespace kloss::detail {

/// Rows that are cut into spans, each of which is partitioned by itself.
struct Partition {
  /// Each team adds up the counts of all of its span's teams, so there may not be very many.
  static constexpr int most_teams_per_span = 1024;

  RowMemory memory;
  std::int64_t span;
  int* team_counts;
  int* ends;   ///< for each span, the index at which its live rows end
  int* order;  ///< the row that comes to each place
  /// The first span counts at least this many as live. A GEMM without rows would write nothing.
  int least_live = 0;
  /// Whether a row must have a gradient to be live. Otherwise it need only not be ignored.
  bool by_gradient = false;
  LossSpec spec{};  ///< of the rows' statistics, if `by_gradient`

  /// Takes memory for up to `rows` rows.
  static Partition take(Arena& arena, std::int64_t rows, std::int64_t span) {
    Partition result{{rows}, Greatest{}(span, std::int64_t{1})};
    result.team_counts = arena.take<int>(result.teams().count);
    result.ends = arena.take<int>(result.spans());
    result.order = arena.take<int>(rows);
    return result;
  }

  std::int64_t spans() const { return divide_up(memory.rows, span); }
  KLOSS_INLINE std::int64_t rows_per_team() const {
    return Greatest{}(std::int64_t{most_team_size}, divide_up(span, most_teams_per_span));
  }
  KLOSS_INLINE int teams_per_span() const {
    return static_cast<int>(divide_up(span, rows_per_team()));
  }
  TeamGrid teams() const { return {spans() * teams_per_span()}; }

  /// One team's rows, and the first row of their span.
  struct Share {
    int span_first;
    int first;
    int count;
  };

  KLOSS_INLINE Share share_of(int team) const {
    const std::int64_t span_first = team / teams_per_span() * span;
    const std::int64_t end = Least{}(span_first + span, memory.rows);
    const std::int64_t first = Least{}(span_first + team % teams_per_span() * rows_per_team(), end);
    return {static_cast<int>(span_first), static_cast<int>(first),
            static_cast<int>(Least{}(rows_per_team(), end - first))};
  }

  /// A bad row is not ignored, so it is still found and reported.
  KLOSS_INLINE bool is_live(int row) const {
    return by_gradient ? !memory.is_idle(spec, row) : memory.tasks[row].label.column != ignored_row;
  }
};

/// Counts each team's live rows, and notes which they are.
struct CountLiveJob {
  static constexpr const char* label = "kloss::count_live";

  Partition rows;
  int* marks;

  TeamGrid teams() const { return rows.teams(); }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const Partition::Share share = rows.share_of(team.league_rank());
    int live = 0;
    team.sum(share.count, live, [&](int i, int& sum) {
      sum += marks[share.first + i] = rows.is_live(share.first + i) ? 1 : 0;
    });
    if (team.team_rank() == 0) rows.team_counts[team.league_rank()] = live;
  }
};

/// Writes the order and the ends. It replaces each mark by its row's own index.
struct OrderRowsJob {
  static constexpr const char* label = "kloss::order_rows";

  struct Counts {
    int before = 0;
    int all = 0;

    static KLOSS_INLINE Counts identity() { return {}; }
    static KLOSS_INLINE void join(Counts& into, const Counts& part) {
      into.before += part.before;
      into.all += part.all;
    }
  };

  Partition rows;
  int* marks;
  RowTask* tasks = nullptr;  ///< if given, it gets the tasks in their new order

  TeamGrid teams() const { return rows.teams(); }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const Partition::Share share = rows.share_of(team.league_rank());
    const int span = team.league_rank() / rows.teams_per_span();
    const int own = team.league_rank() % rows.teams_per_span();
    const Counts live = team.reduce(rows.teams_per_span(), Counts{}, [&](int i, Counts& sums) {
      const int count = rows.team_counts[span * rows.teams_per_span() + i];
      Counts::join(sums, {i < own ? count : 0, count});
    });
    if (own == 0 && team.team_rank() == 0)
      rows.ends[span] = Greatest{}(share.span_first + live.all, rows.least_live);
    const auto is_live = [&](int i) { return marks[share.first + i] != 0; };
    team.rank(share.count, is_live, [&](int i, int live_in_team) {
      const int row = share.first + i;
      const int earlier = live.before + live_in_team;
      const int place = is_live(i) ? share.span_first + earlier : row - earlier + live.all;
      rows.order[place] = row;
      marks[row] = row;
      if (tasks != nullptr) tasks[place] = rows.memory.tasks[row];
    });
  }
};

/// Fills each idle row among the first of a block with a live row from behind those. That moves
/// the fewest rows. Each team moves one row.
struct FillHolesJob {
  static constexpr const char* label = "kloss::fill_holes";

  Partition rows;  ///< of one span
  int* places;     ///< of each row. The two rows of a move trade theirs
  Matrix values;   ///< with rows on 16-byte boundaries
  int columns;

  TeamGrid teams() const { return {rows.memory.rows / 2}; }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    using Words = Stored<float, wide_bytes / sizeof(float)>;
    constexpr int batch = 8;
    const int live = rows.ends[0];
    const int move = team.league_rank();
    if (live + move >= rows.memory.rows) return;
    const int hole = rows.order[live + move];
    if (hole >= live) return;
    const int mover = rows.order[live - 1 - move];
    if (team.team_rank() == 0) {
      places[hole] = mover;
      places[mover] = hole;
    }
    const auto* const source = reinterpret_cast<const Words*>(values.at(mover));
    auto* const target = reinterpret_cast<Words*>(values.at(hole));
    const int count = divide_up(columns, wide_bytes / size_of(values.type));
    const int step = team.team_size();
    for (int first = team.team_rank(); first < count; first += batch * step) {
      Words words[batch];
      KLOSS_UNROLL
      for (int i = 0; i < batch; ++i)
        words[i] = load_wide<float, Words::words>(source + Least{}(first + i * step, count - 1));
      KLOSS_UNROLL
      for (int i = 0; i < batch; ++i) {
        if (first + i * step < count) store_wide(target + first + i * step, words[i]);
      }
    }
  }
};

}  // namespace kloss::detail
