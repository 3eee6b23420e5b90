// Each row's likeliest columns. One team takes a row.
#pragma once

#include <bit>

#include "lanes/small_teams.hpp"
#include "sweep/chosen_jobs.hpp"
#include "sweep/slice.hpp"
#include "sweep/top_keys.hpp"
#include "terms/normaliser.hpp"

namespace kloss::detail {

/// With less room than 512 keys, a small k would sort more often.
inline int top_capacity(int count) {
  return std::max(512, 2 * static_cast<int>(std::bit_ceil(static_cast<unsigned>(count))));
}

/// In keys: those of a LeastKeys, and a list of `count` tiles.
KLOSS_INLINE int top_scratch(int capacity, int count) { return capacity + 1 + divide_up(count, 2); }

inline int top_scratch_bytes(int count) {
  return top_scratch(top_capacity(count), count) * static_cast<int>(sizeof(SortKey));
}

struct SelectKernel {
  /// A thread's columns in one step are the bits of one word.
  static constexpr int columns_per_step = 32;

  SelectJob job;
  Tiling tiling{job.block};
  int capacity = top_capacity(job.count);

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const std::int64_t row = team.league_rank();
    if (job.block.tasks[row].skipped()) return;
    SortKey* const best = job.best + row * job.count;
    const SortKey* const earlier = job.first ? nullptr : best;
    SortKey* const scratch = scratch_of<SortKey>(team, top_scratch(capacity, job.count));
    int* const tiles = reinterpret_cast<int*>(scratch + capacity + 1);
    const float bound =
        job.tiles.parts.count > job.count ? list_tiles(team, scratch, earlier, tiles) : -infinity;
    LeastKeys<Team> least(team, scratch, job.count, capacity, earlier);
    if (bound > -FLT_MAX) {
      offer_tiles(team, tiles, bound, least);
    } else {
      with_storage(job.block.student.type, [&]<class T>(T) {
        for (int index = 0; index < tiling.slices; ++index) offer_slice<T>(team, index, least);
      });
    }
    const SortKey* const keys = least.prune();
    for (int i = team.team_rank(); i < job.count; i += team.team_size()) best[i] = keys[i];
  }

  /// Only the k tiles with the highest maxima can matter, or fewer if earlier columns beat them.
  /// Lists each one's first column, or a negative number, and returns the lowest x that can matter.
  template <class Team>
  KLOSS_INLINE float list_tiles(const Team& team, SortKey* scratch, const SortKey* earlier,
                                int* tiles) const {
    const Parts& parts = job.tiles.parts;
    const std::uint32_t* const words =
        parts.words + std::int64_t{team.league_rank()} * word_count(parts.spec, parts.round);
    LeastKeys<Team> least(team, scratch, job.count, capacity, earlier);
    for (int start = 0; start < parts.count; start += team.team_size()) {
      const int tile = start + team.team_rank();
      least.offer(tile < parts.count ? 1 : 0, [&](int /*bit*/) {
        Statistics<float> part;
        decode(parts.spec, Fields::maxima, words + tile * parts.stride, part);
        return TopKey::of(part.student_max, job.block.first_column + tile * job.tiles.columns);
      });
    }
    const SortKey* const keys = least.prune();
    for (int i = team.team_rank(); i < job.count; i += team.team_size())
      tiles[i] = TopKey::column(keys[i]) - job.block.first_column;
    team.team_barrier();
    return TopKey::logit(least.last());
  }

  template <class Team>
  KLOSS_INLINE void offer_tiles(const Team& team, const int* tiles, float bound,
                                LeastKeys<Team>& least) const {
    constexpr int width = Slice<float>::width;
    const Block& block = job.block;
    const auto* const x = reinterpret_cast<const float*>(block.student.at(team.league_rank()));
    const int chunks = job.tiles.columns / width;
    for (int start = 0; start < job.count * chunks;
         start += team.team_size() * columns_per_step / width) {
      // Past the block, if that chunk is not to be read.
      const auto column_of = [&](int bit) {
        const int chunk = start + bit / width * team.team_size() + team.team_rank();
        const int tile = chunk < job.count * chunks ? tiles[chunk / chunks] : -1;
        return tile < 0 ? block.columns : tile + chunk % chunks * width + bit % width;
      };
      std::uint32_t pending = 0;
      KLOSS_UNROLL
      for (int bit = 0; bit < columns_per_step; bit += width) {
        const int column = column_of(bit);
        const auto values =
            unpack(load_wide<float, width>(x + (column < block.columns ? column : 0)));
        KLOSS_UNROLL
        for (int i = 0; i < width; ++i)
          pending |= column + i < block.columns && values.part[i] >= bound ? 1U << (bit + i) : 0;
      }
      least.offer(pending, [&](int bit) {
        const int column = column_of(bit);
        return TopKey::of(x[column], block.first_column + column);
      });
    }
  }

  template <class T, class Team>
  KLOSS_INLINE void offer_slice(const Team& team, int index, LeastKeys<Team>& least) const {
    constexpr int width = Slice<T>::width;
    constexpr int batch = columns_per_step / width;
    Block block = job.block;
    remove_teacher(block.spec);
    block.student.type = storage_type<T>;
    const Slice<T> slice(block, tiling, team.league_rank(), index);
    const int step = team.team_size() * width;
    for (int start = 0; start < slice.length(); start += batch * step) {
      Chunk<typename Slice<T>::Lanes> chunks[batch]{};
      slice.load(start + team.team_rank() * width, step, chunks);
      // Earlier steps had lower columns, so an equal x loses. Until enough are kept, this is NaN.
      const float bound = TopKey::logit(least.last());
      std::uint32_t pending = 0;
      KLOSS_UNROLL
      for (int i = 0; i < columns_per_step; ++i)
        pending |= chunks[i / width].student.part[i % width] <= bound ? 0 : 1U << i;
      const int first = chunks[0].column;
      const int begin = chunks[0].first;
      const int end = chunks[0].last;
      // The few that pass are read again, since registers have no addresses.
      least.offer(pending, [&](int i) {
        const int offset = i / width * step + i % width;
        if (offset < begin || offset >= end) return TopKey::none;
        return TopKey::of(element(block.student, team.league_rank(), offset - begin),
                          first + offset);
      });
    }
  }
};

struct RankKernel {
  RankJob job;
  int capacity = top_capacity(job.call.top_count);

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const std::int64_t row = team.league_rank();
    const RowTask& task = job.block.tasks[row];
    const SortKey* const keys = task.skipped() ? nullptr : merged(team);
    const LossSpec spec = spec_of_row(job.block.spec, task.temperatures);
    for (int i = team.team_rank(); i < job.call.top_count; i += team.team_size()) {
      const int column = keys == nullptr ? padding_id : TopKey::column(keys[i]);
      double log_prob = keys == nullptr ? task.value_if_skipped() : -infinity;
      if (column != padding_id) {
        log_prob =
            NormaliserTerms::log_prob(spec, job.statistics[row].load(spec), TopKey::logit(keys[i]));
      }
      job.call.top_ids.row(task.number).set_integer(i, column);
      job.call.top_log_probs.row(task.number).set_float(i, log_prob);
    }
  }

  template <class Team>
  KLOSS_INLINE const SortKey* merged(const Team& team) const {
    const int count = job.call.top_count;
    const SortKey* const first = job.best + std::int64_t{team.league_rank()} * count;
    if (job.ranks == 1) return first;
    LeastKeys<Team> least(team, scratch_of<SortKey>(team, capacity + 1), count, capacity, first);
    for (int rank = 1; rank < job.ranks; ++rank) {
      const SortKey* const keys = first + rank * job.block.rows * count;
      for (int start = 0; start < count; start += team.team_size()) {
        const int i = start + team.team_rank();
        least.offer(i < count ? 1 : 0, [&](int /*bit*/) { return keys[i]; });
      }
    }
    return least.prune();
  }
};

}  // namespace kloss::detail
