// The kernels that put a call's live rows first. Each is stable and uses no atomics, so a call's
// rows have the same order every time, and on every rank.
#pragma once

#include "backend/arena.hpp"
#include "backend/backend.hpp"
#include "rows/live_rows.hpp"
#include "rows/prepare.hpp"

namespace kloss::detail {

/// Rows that are cut into spans, each of which is partitioned by itself. An `IsLive` says whether a
/// row is live, and its `place(row, index, is_live)` is told where each row goes.
struct Partition {
  /// Each team adds up the counts of all of its span's teams, so there may not be very many.
  static constexpr int most_teams_per_span = 1024;

  std::int64_t rows = 0;
  std::int64_t span = 1;
  int* team_counts = nullptr;
  int* ends = nullptr;   ///< for each span, the index at which its live rows end
  int* order = nullptr;  ///< the row that comes to each index

  /// Takes memory for up to `rows` rows.
  static Partition take(Arena& arena, std::int64_t rows, std::int64_t span) {
    Partition result{rows, Greatest{}(span, std::int64_t{1})};
    result.team_counts = arena.take<int>(result.teams().count);
    result.ends = arena.take<int>(result.spans());
    result.order = arena.take<int>(rows);
    return result;
  }

  /// With `has_first`, the first row counts as live in any case. A GEMM without rows would not
  /// write its result.
  template <class IsLive>
  void run(const Backend& backend, const IsLive& is_live, bool has_first) const;

  std::int64_t spans() const { return divide_up(rows, span); }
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
    const std::int64_t end = Least{}(span_first + span, rows);
    const std::int64_t first = Least{}(span_first + team % teams_per_span() * rows_per_team(), end);
    return {static_cast<int>(span_first), static_cast<int>(first),
            static_cast<int>(Least{}(rows_per_team(), end - first))};
  }
};

template <class IsLive>
struct CountLiveJob {
  static constexpr const char* label = "kloss::count_live";

  Partition rows;
  IsLive is_live;

  TeamGrid teams() const { return rows.teams(); }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const Partition::Share share = rows.share_of(team.league_rank());
    int live = 0;
    team.sum(share.count, live, [&](int i, int& sum) { sum += is_live(share.first + i) ? 1 : 0; });
    if (team.team_rank() == 0) rows.team_counts[team.league_rank()] = live;
  }
};

/// The live rows of a span, and those of them that earlier teams have.
struct LiveCounts {
  int before = 0;
  int all = 0;

  static KLOSS_INLINE LiveCounts identity() { return {}; }
  static KLOSS_INLINE void join(LiveCounts& into, const LiveCounts& part) {
    into.before += part.before;
    into.all += part.all;
  }
};

template <class IsLive>
struct OrderRowsJob {
  static constexpr const char* label = "kloss::order_rows";

  Partition rows;
  IsLive is_live;
  int least_end;

  TeamGrid teams() const { return rows.teams(); }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const Partition::Share share = rows.share_of(team.league_rank());
    const int span = team.league_rank() / rows.teams_per_span();
    const int own = team.league_rank() % rows.teams_per_span();
    const LiveCounts live =
        team.reduce(rows.teams_per_span(), LiveCounts{}, [&](int i, LiveCounts& sums) {
          const int count = rows.team_counts[span * rows.teams_per_span() + i];
          LiveCounts::join(sums, {i < own ? count : 0, count});
        });
    if (own == 0 && team.team_rank() == 0)
      rows.ends[span] = Greatest{}(share.span_first + live.all, least_end);
    const auto holds = [&](int i) { return is_live(share.first + i); };
    team.rank(share.count, holds, [&](int i, bool counts, int live_in_team) {
      const int row = share.first + i;
      const int earlier = live.before + live_in_team;
      const int index = counts ? share.span_first + earlier : row - earlier + live.all;
      rows.order[index] = row;
      is_live.place(row, index, counts);
    });
  }
};

template <class IsLive>
void Partition::run(const Backend& backend, const IsLive& is_live, bool has_first) const {
  launch(backend, CountLiveJob<IsLive>{*this, is_live});
  launch(backend, OrderRowsJob<IsLive>{*this, is_live, has_first ? 1 : 0});
}

/// A bad row is not ignored, so it is still found and reported.
struct IsNotIgnored {
  PrepareJob prepare;

  KLOSS_INLINE bool operator()(int row) const {
    return !prepare.is_ignored(row, prepare.inputs_of(row));
  }
  KLOSS_INLINE void place(int /*row*/, int /*index*/, bool /*is_live*/) const {}
};

}  // namespace kloss::detail
