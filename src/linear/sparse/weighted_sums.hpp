// A sparse head's gradients. Each row of a gradient is a weighted sum of rows of the other operand.
#pragma once

#include "linear/sparse/by_column.hpp"
#include "linear/sparse/features.hpp"
#include "rows/copy.hpp"

namespace kloss::detail {

/// What the jobs below share. A team takes one piece of one row's features. Teams that run together
/// take the same piece, so that this much of `source` stays in the cache.
struct WeightedSums {
  static constexpr int piece = most_team_size * Features::parts;
  /// The loads that each thread has in flight.
  static constexpr int batch = 4;

  Matrix source;  ///< counts as all ones if it has no data
  int features;
  Matrix target;
  bool accumulate;
  std::int64_t rows;  ///< of the target
  bool is_wide = has_wide_features(source, features);

  TeamGrid teams() const {
    return {rows * divide_up(features, +piece),
            features > piece / 4 ? most_team_size : least_team_size};
  }

  KLOSS_INLINE int row_of(int team) const { return team % static_cast<int>(rows); }

  /// Stores `sum_at(feature)` for each of this thread's runs of features.
  template <class Team, class SumAt>
  KLOSS_INLINE void write(const Team& team, SumAt sum_at) const {
    const int first = team.league_rank() / static_cast<int>(rows) * piece;
    for (int feature = first + team.team_rank() * Features::parts;
         feature < Least{}(first + piece, features);
         feature += team.team_size() * Features::parts) {
      const Features sum = sum_at(feature);
      with_storage(target.type, [&]<class T>(T) KLOSS_LAMBDA_INLINE {
        store_features(reinterpret_cast<T*>(target.at(row_of(team.league_rank()), feature)),
                       features - feature, sum, accumulate);
      });
    }
  }

  /// The sum of `summand(i)` for i in [first, end).
  template <class SummandAt>
  KLOSS_INLINE Features sum(int feature, int first, int end, SummandAt summand) const {
    Features total = 0;
    if (source.data == nullptr) {
      for (int i = first; i < end; ++i) total = total + summand(i).factor;
      return total;
    }
    with_storage(source.type, [&]<class T>(T) KLOSS_LAMBDA_INLINE {
      for (; first < end; first += batch) {
        const T* sources[batch];
        float factors[batch];
        KLOSS_UNROLL
        for (int i = 0; i < batch; ++i) {
          const Summand each = summand(Least{}(first + i, end - 1));
          sources[i] = static_cast<const T*>(source.data) + each.row * source.pitch;
          factors[i] = each.factor;
        }
        Features values[batch];
        load_features(sources, feature, features - feature, is_wide, values);
        KLOSS_UNROLL
        for (int i = 0; i < batch; ++i) {
          if (first + i < end) total = total + values[i] * factors[i];
        }
      }
    });
    return total;
  }
};

/// Each row's hidden gradient, from its chosen rows of the weight.
struct RowSumsJob {
  static constexpr const char* label = "kloss::row_sums";
  static constexpr int teams_per_multiprocessor = 8;

  WeightedSums sums;
  const float* gradients;
  Runs runs;  ///< as they are seeded

  TeamGrid teams() const { return sums.teams(); }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const int row = sums.row_of(team.league_rank());
    const SortKey* const keys = runs.keys + row * runs.pitch;
    sums.write(team, [&](int feature) KLOSS_LAMBDA_INLINE {
      return sums.sum(feature, 0, runs.lengths[row], [&](int i) KLOSS_LAMBDA_INLINE {
        return Summand{static_cast<int>(major_of(keys[i])), gradients[minor_of(keys[i])]};
      });
    });
  }
};

/// All entries by column. A frequent column's would hold up one team, so they are cut into
/// stretches, and each stretch that lies within one column is summed beforehand.
struct ColumnIndex {
  Runs run;
  const Summand* summands;
  const int* starts;
  int stretch;
  Matrix stretch_sums;  ///< float32
};

/// Sums those stretches.
struct StretchSumsJob {
  static constexpr const char* label = "kloss::stretch_sums";
  static constexpr int teams_per_multiprocessor = 8;

  WeightedSums sums;
  ColumnIndex index;

  TeamGrid teams() const { return sums.teams(); }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const int first = sums.row_of(team.league_rank()) * index.stretch;
    const int end = first + index.stretch;
    const SortKey* const keys = index.run.keys;
    if (end > index.run.lengths[0] || major_of(keys[first]) != major_of(keys[end - 1])) return;
    sums.write(team, [&](int feature) KLOSS_LAMBDA_INLINE {
      return sums.sum(feature, first, end, [&](int i) { return index.summands[i]; });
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
    const int column = sums.row_of(team.league_rank());
    const int first = index.starts[column];
    const int end = index.starts[column + 1];
    if (first == end && sums.accumulate) return;
    // The entries in [skipped_from, skipped_from + skipped) lie in whole stretches.
    int skipped_from = end;
    int skipped = 0;
    if (end - first >= index.stretch) {
      skipped_from = round_up(first, index.stretch);
      skipped = (end - skipped_from) / index.stretch * index.stretch;
    }
    sums.write(team, [&](int feature) KLOSS_LAMBDA_INLINE {
      Features total = sums.sum(feature, first, end - skipped, [&](int i) {
        return index.summands[i < skipped_from ? i : i + skipped];
      });
      for (int i = skipped_from; i < skipped_from + skipped; i += index.stretch) {
        const char* const part = index.stretch_sums.at(i / index.stretch, feature);
        total =
            total + load_features(reinterpret_cast<const float*>(part), sums.features - feature);
      }
      return total;
    });
  }
};

}  // namespace kloss::detail
