// Each row's likeliest columns. One team takes a row.
#pragma once

#include <bit>

#include "chosen/chosen_call.hpp"
#include "chosen/top_keys.hpp"
#include "rows/merge.hpp"
#include "rows/slice.hpp"

namespace kloss::detail {

/// The keys that a team holds between sorts. With fewer than 512, a small k would sort too often.
constexpr int top_capacity(int count) {
  return std::max(512, 2 * static_cast<int>(std::bit_ceil(static_cast<unsigned>(count))));
}

/// Room for a LeastKeys, followed by a list of `count` tiles.
constexpr int top_scratch_bytes(int count) {
  return (top_capacity(count) + 1 + divide_up(count, 2)) * static_cast<int>(sizeof(SortKey));
}

/// Finds each row's likeliest columns, among a stored block and the blocks before it.
struct SelectTopJob {
  static constexpr const char* label = "kloss::select_top";
  /// A thread marks its candidates of one step in the bits of one word.
  static constexpr int columns_per_step = 32;

  Block block;  ///< without a teacher
  Parts parts;  ///< the first round of each tile, if the block is float32 from a producer
  int tile_columns;
  bool is_first_block;
  int count;
  SortKey* kept;  ///< [rows, count]
  Slicing slicing{block};
  int capacity = top_capacity(count);
  int scratch_bytes = top_scratch_bytes(count);

  TeamGrid teams() const { return {block.rows, most_team_size, scratch_bytes}; }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const std::int64_t row = team.league_rank();
    if (block.tasks[row].skipped()) return;
    SortKey* const best = kept + row * count;
    const SortKey* const earlier = is_first_block ? nullptr : best;
    auto* const scratch = static_cast<SortKey*>(team.take_scratch(scratch_bytes));
    int* const tiles = reinterpret_cast<int*>(scratch + capacity + 1);
    const float bound = parts.count > count ? list_tiles(team, scratch, earlier, tiles) : -infinity;
    LeastKeys<Team> least(team, scratch, count, capacity, earlier);
    if (bound > -FLT_MAX) {
      offer_tiles(team, tiles, bound, least);
    } else {
      with_storage(block.student.type, [&]<class T>(T) {
        for (int index = 0; index < slicing.slices; ++index) offer_slice<T>(team, index, least);
      });
    }
    const SortKey* const keys = least.prune();
    for (int i = team.team_rank(); i < count; i += team.team_size()) best[i] = keys[i];
  }

  /// Only the k tiles with the highest maxima can matter, or fewer if earlier columns beat them.
  /// Lists each such tile's first column, and a negative number for the rest of the k. Returns the
  /// lowest x that can matter.
  template <class Team>
  KLOSS_INLINE float list_tiles(const Team& team, SortKey* scratch, const SortKey* earlier,
                                int* tiles) const {
    const std::uint32_t* const words =
        parts.words + std::int64_t{team.league_rank()} * word_count(parts.spec, parts.round);
    LeastKeys<Team> least(team, scratch, count, capacity, earlier);
    for (int start = 0; start < parts.count; start += team.team_size()) {
      const int tile = start + team.team_rank();
      least.offer(tile < parts.count ? 1 : 0, [&](int /*bit*/) {
        Statistics<float> part;
        decode(parts.spec, Fields::maxima, words + tile * parts.stride, part);
        return TopKey::of(part.student_max, block.first_column + tile * tile_columns);
      });
    }
    const SortKey* const keys = least.prune();
    for (int i = team.team_rank(); i < count; i += team.team_size())
      tiles[i] = TopKey::column(keys[i]) - block.first_column;
    team.team_barrier();
    return TopKey::logit(least.last());
  }

  template <class Team>
  KLOSS_INLINE void offer_tiles(const Team& team, const int* tiles, float bound,
                                LeastKeys<Team>& least) const {
    constexpr int width = Slice<float>::width;
    const auto* const x = reinterpret_cast<const float*>(block.student.at(team.league_rank()));
    const int chunks = tile_columns / width;
    for (int start = 0; start < count * chunks;
         start += team.team_size() * columns_per_step / width) {
      // A chunk that need not be read gets a column past the block.
      const auto column_of = [&](int bit) {
        const int chunk = start + bit / width * team.team_size() + team.team_rank();
        const int tile = chunk < count * chunks ? tiles[chunk / chunks] : -1;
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
    // As constants, these let the compiler drop the teacher and the other types.
    Block narrowed = block;
    remove_teacher(narrowed.spec);
    narrowed.student.type = storage_type<T>;
    const Slice<T> slice(narrowed, slicing, team.league_rank(), index);
    const int step = team.team_size() * width;
    for (int start = 0; start < slice.length(); start += batch * step) {
      Chunk<typename Slice<T>::Lanes> chunks[batch]{};
      slice.load(start + team.team_rank() * width, step, chunks);
      // An equal x loses to the lower columns of earlier steps. With under k keys, this is NaN.
      const float bound = TopKey::logit(least.last());
      std::uint32_t pending = 0;
      KLOSS_UNROLL
      for (int i = 0; i < columns_per_step; ++i)
        pending |= chunks[i / width].student.part[i % width] <= bound ? 0 : 1U << i;
      const int first = chunks[0].column;
      const int begin = chunks[0].first;
      const int end = chunks[0].last;
      // The few candidates are loaded again, since registers cannot be indexed.
      least.offer(pending, [&](int i) {
        const int offset = i / width * step + i % width;
        if (offset < begin || offset >= end) return TopKey::none;
        return TopKey::of(element(narrowed.student, team.league_rank(), offset - begin),
                          first + offset);
      });
    }
  }
};

/// Merges the shards' likeliest columns, and writes their ids and log-probabilities.
struct WriteTopJob {
  static constexpr const char* label = "kloss::write_top";

  ChosenCall call;
  Block block;
  const PackedStatistics* statistics;
  const SortKey* best;  ///< [ranks, rows, count]
  int ranks;
  int capacity = top_capacity(call.top_count);
  int scratch_bytes = ranks > 1 ? top_scratch_bytes(call.top_count) : 0;

  TeamGrid teams() const { return teams_for_ids(block.rows, call.top_count, scratch_bytes); }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const std::int64_t row = team.league_rank();
    const RowTask& task = block.tasks[row];
    const SortKey* const keys = task.skipped() ? nullptr : merged(team);
    const LossSpec spec = spec_of_row(block.spec, task.temperatures);
    for (int i = team.team_rank(); i < call.top_count; i += team.team_size()) {
      const int column = keys == nullptr ? padding_id : TopKey::column(keys[i]);
      double log_prob = keys == nullptr ? task.value_if_skipped() : -infinity;
      if (column != padding_id) {
        log_prob =
            NormaliserTerms::log_prob(spec, statistics[row].load(spec), TopKey::logit(keys[i]));
      }
      call.top_ids.row(task.number).set_integer(i, column);
      call.top_log_probs.row(task.number).set_float(i, log_prob);
    }
  }

  template <class Team>
  KLOSS_INLINE const SortKey* merged(const Team& team) const {
    const int count = call.top_count;
    const SortKey* const first = best + std::int64_t{team.league_rank()} * count;
    if (ranks == 1) return first;
    auto* const scratch = static_cast<SortKey*>(team.take_scratch(scratch_bytes));
    LeastKeys<Team> least(team, scratch, count, capacity, first);
    for (int rank = 1; rank < ranks; ++rank) {
      const SortKey* const keys = first + rank * block.rows * count;
      for (int start = 0; start < count; start += team.team_size()) {
        const int i = start + team.team_rank();
        least.offer(i < count ? 1 : 0, [&](int /*bit*/) { return keys[i]; });
      }
    }
    return least.prune();
  }
};

}  // namespace kloss::detail
