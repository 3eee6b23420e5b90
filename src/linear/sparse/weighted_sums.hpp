// A sparse head's gradients. Each row of a gradient is a weighted sum of rows of the other operand.
#pragma once

#include "linear/sparse/by_column.hpp"
#include "linear/sparse/features.hpp"
#include "rows/copy.hpp"

namespace kloss::detail {

/// What the jobs below share. A few threads take one piece of one row's features, each a few runs
/// of it. Teams that run together take the same piece, so that this much of `source` stays cached.
struct WeightedSums {
  /// A thread loads this many runs of each of `batch` rows at a time. With one run, too few loads
  /// are in flight.
  static constexpr int runs_per_thread = 2;
  static constexpr int batch = 4;
  /// The threads for a piece. The weight has many more rows than the hidden states, and so needs
  /// narrower pieces. Still narrower ones would leave more of a warp idle on ragged lists.
  static constexpr int weight_lanes = 16;
  static constexpr int hidden_lanes = 32;
  static constexpr int least_piece = weight_lanes * runs_per_thread * Features::parts;

  struct Total {
    Features run[runs_per_thread];
  };

  Matrix source;  ///< counts as all ones if it has no data
  int features;
  Matrix target;
  bool accumulate;
  std::int64_t rows;  ///< of the target
  int lanes;
  bool is_wide = has_wide_features(source, features);
  int teams_per_piece = static_cast<int>(divide_up(rows, most_team_size / lanes));

  KLOSS_INLINE int step() const { return lanes * Features::parts; }
  TeamGrid teams() const {
    return {std::int64_t{teams_per_piece} * divide_up(features, runs_per_thread * step())};
  }

  /// Calls `use(row, feature)` for this thread's first run.
  template <class Team, class Use>
  KLOSS_INLINE void share_out(const Team& team, Use use) const {
    const int first_row = team.league_rank() % teams_per_piece * (most_team_size / lanes);
    const int first = team.league_rank() / teams_per_piece * runs_per_thread * step();
    for (int thread = team.team_rank(); thread < most_team_size; thread += team.team_size()) {
      const int row = first_row + thread / lanes;
      const int feature = first + thread % lanes * Features::parts;
      if (row < rows && feature < features) use(row, feature);
    }
  }

  /// Where a thread's run starts. One that lies past the end repeats the first.
  KLOSS_INLINE int start_of(int feature, int run) const {
    return feature + run * step() < features ? feature + run * step() : feature;
  }

  KLOSS_INLINE void write(int row, int feature, const Total& total) const {
    with_storage(target.type, [&]<class T>(T) KLOSS_LAMBDA_INLINE {
      KLOSS_UNROLL
      for (int run = 0; run < runs_per_thread; ++run) {
        if (const int first = feature + run * step(); first < features)
          store_features(reinterpret_cast<T*>(target.at(row, first)), features - first,
                         total.run[run], accumulate);
      }
    });
  }

  /// The sum of `summand(i)` for i in [first, end).
  template <class SummandAt>
  KLOSS_INLINE Total sum(int feature, int first, int end, SummandAt summand) const {
    Total total;
    KLOSS_UNROLL
    for (int run = 0; run < runs_per_thread; ++run) total.run[run] = 0;
    if (source.data == nullptr) {
      for (int i = first; i < end; ++i) total.run[0] = total.run[0] + summand(i).factor;
      return total;
    }
    with_storage(source.type, [&]<class T>(T) KLOSS_LAMBDA_INLINE {
      const auto row_of = [&](const Summand& each) {
        return static_cast<const T*>(source.data) + each.row * source.pitch;
      };
      for (; is_wide && first < end; first += batch) {
        Stored<T, Features::parts> loaded[batch][runs_per_thread];
        float factors[batch];
        KLOSS_UNROLL
        for (int i = 0; i < batch; ++i) {
          const Summand each = summand(Least{}(first + i, end - 1));
          factors[i] = each.factor;
          KLOSS_UNROLL
          for (int run = 0; run < runs_per_thread; ++run)
            loaded[i][run] = load_wide<T, Features::parts>(row_of(each) + start_of(feature, run));
        }
        KLOSS_UNROLL
        for (int i = 0; i < batch * runs_per_thread; ++i) {
          Features& run = total.run[i % runs_per_thread];
          if (first + i / runs_per_thread < end)
            run = run + unpack(loaded[i / runs_per_thread][i % runs_per_thread]) *
                            factors[i / runs_per_thread];
        }
      }
      for (; first < end; ++first)
        add(total, feature, row_of(summand(first)), summand(first).factor);
    });
    return total;
  }

  /// Adds `factor` times this thread's runs of any row.
  template <class T>
  KLOSS_INLINE void add(Total& total, int feature, const T* row, float factor) const {
    KLOSS_UNROLL
    for (int run = 0; run < runs_per_thread; ++run) {
      const int first = start_of(feature, run);
      total.run[run] = total.run[run] + load_features(row + first, features - first) * factor;
    }
  }
};

/// Each row's hidden gradient, from its chosen rows of the weight.
struct RowSumsJob {
  static constexpr const char* label = "kloss::row_sums";
  static constexpr int teams_per_multiprocessor = 6;

  WeightedSums sums;
  const float* gradients;
  Runs runs;  ///< as they are seeded

  TeamGrid teams() const { return sums.teams(); }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    sums.share_out(team, [&](int row, int feature) KLOSS_LAMBDA_INLINE {
      const SortKey* const keys = runs.keys + row * runs.pitch;
      const auto summand = [&](int i) KLOSS_LAMBDA_INLINE {
        return Summand{static_cast<int>(major_of(keys[i])), gradients[minor_of(keys[i])]};
      };
      sums.write(row, feature, sums.sum(feature, 0, runs.lengths[row], summand));
    });
  }
};

/// All entries by column. A frequent column's would hold up one team, so they are cut into
/// stretches, and each stretch that lies within one column is summed beforehand.
struct ColumnIndex {
  /// Stretches have this many entries, or more if `stretch_sums` has no room for so many sums.
  static constexpr int least_stretch = 128;

  Runs run;
  const Summand* summands;
  const int* starts;
  int most_stretches;
  Matrix stretch_sums;  ///< float32

  KLOSS_INLINE int stretch() const {
    return Greatest{}(divide_up(run.lengths[0], most_stretches), +least_stretch);
  }
};

/// Sums each stretch of a ColumnIndex that lies within one column.
struct StretchSumsJob {
  static constexpr const char* label = "kloss::stretch_sums";
  static constexpr int teams_per_multiprocessor = 8;

  WeightedSums sums;
  ColumnIndex index;

  TeamGrid teams() const { return sums.teams(); }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    sums.share_out(team, [&](int stretch, int feature) KLOSS_LAMBDA_INLINE {
      const int first = stretch * index.stretch();
      const int end = first + index.stretch();
      const SortKey* const keys = index.run.keys;
      if (end > index.run.lengths[0] || major_of(keys[first]) != major_of(keys[end - 1])) return;
      sums.write(stretch, feature,
                 sums.sum(feature, first, end, [&](int i) { return index.summands[i]; }));
    });
  }
};

/// Each column's gradient of the weight, from the hidden states, or of the bias.
struct ColumnSumsJob {
  static constexpr const char* label = "kloss::column_sums";
  static constexpr int teams_per_multiprocessor = 8;

  WeightedSums sums;
  ColumnIndex index;

  TeamGrid teams() const { return sums.teams(); }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    sums.share_out(team, [&](int column, int feature) KLOSS_LAMBDA_INLINE {
      const int first = index.starts[column];
      const int end = index.starts[column + 1];
      if (first == end && sums.accumulate) return;
      // The entries in [skipped_from, skipped_from + skipped) lie in whole stretches.
      int skipped_from = end;
      int skipped = 0;
      int stretch = ColumnIndex::least_stretch;
      if (end - first >= stretch) {
        stretch = index.stretch();
        skipped_from = Least{}(round_up(first, stretch), end);
        skipped = (end - skipped_from) / stretch * stretch;
      }
      auto total = sums.sum(feature, first, end - skipped, [&](int i) {
        return index.summands[i < skipped_from ? i : i + skipped];
      });
      for (int i = skipped_from; i < skipped_from + skipped; i += stretch) {
        const char* const part = index.stretch_sums.at(i / stretch);
        sums.add(total, feature, reinterpret_cast<const float*>(part), 1);
      }
      sums.write(column, feature, total);
    });
  }
};

}  // namespace kloss::detail
