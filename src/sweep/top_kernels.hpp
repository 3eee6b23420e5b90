// Each row's likeliest columns. One team takes a row.
#pragma once

#include <bit>

#include "lanes/small_teams.hpp"
#include "sweep/chosen_jobs.hpp"
#include "sweep/slice.hpp"
#include "terms/normaliser.hpp"

namespace kloss::detail {

/// Keys rise as x falls, and among equals as the column rises. So no two are equal, and a selection
/// does not depend on the order in which they come.
struct TopKey {
  static constexpr SortKey none = ~SortKey{0};

  /// NaN counts as -inf, and -0 as 0.
  static KLOSS_INLINE SortKey of(float x, int column) {
    const float number = x == 0 ? 0 : Math<float>::at_least(x, -infinity);
    return sort_key(flipped(bit_cast<std::uint32_t>(number)), column);
  }
  /// NaN for `none`.
  static KLOSS_INLINE float logit(SortKey key) { return bit_cast<float>(flipped(major_of(key))); }
  /// `padding_id` for `none`.
  static KLOSS_INLINE int column(SortKey key) { return static_cast<int>(minor_of(key)); }

 private:
  static KLOSS_INLINE std::uint32_t flipped(std::uint32_t bits) {
    return bits >> 31 != 0 ? bits : bits ^ 0x7fffffffU;
  }
};

/// The least keys that a team has been offered. Those below the last one kept wait in scratch, and
/// are sorted in when it is full. In a row in random order, that happens a few times.
template <class Team>
class LeastKeys {
 public:
  /// It holds one more key's bytes, for the count.
  KLOSS_INLINE LeastKeys(const Team& team, int wanted, int capacity, const SortKey* earlier)
      : team_(team),
        keys_(scratch_of<SortKey>(team, capacity + 1)),
        count_(reinterpret_cast<int*>(keys_ + capacity)),
        wanted_(wanted),
        capacity_(capacity),
        last_(earlier != nullptr ? earlier[wanted - 1] : TopKey::none) {
    for (int i = team.team_rank(); earlier != nullptr && i < wanted; i += team.team_size())
      keys_[i] = earlier[i];
    if (team.team_rank() == 0) *count_ = earlier != nullptr ? wanted : 0;
    team.team_barrier();
  }

  KLOSS_INLINE SortKey last() const { return last_; }

  /// All threads call this together. Each offers `key_of(i)` for the bits i of `pending`.
  template <class KeyOf>
  KLOSS_INLINE void offer(std::uint32_t pending, KeyOf key_of) {
    for (;; prune()) {
      for (; pending != 0; pending &= pending - 1) {
        const SortKey key = key_of(lowest_bit(pending));
        if (key >= last_) continue;
        const int place = Kokkos::atomic_fetch_add(count_, 1);
        if (place >= capacity_) break;
        keys_[place] = key;
      }
      if (count() <= capacity_) return;
    }
  }

  /// Returns those wanted, in rising order, with `none` for any that are lacking.
  KLOSS_INLINE const SortKey* prune() {
    const int held = Least{}(count(), capacity_);
    int sorted = capacity_;
    while (sorted / 2 >= Greatest{}(held, wanted_)) sorted /= 2;
    for (int i = held + team_.team_rank(); i < sorted; i += team_.team_size())
      keys_[i] = TopKey::none;
    if (team_.team_rank() == 0) *count_ = wanted_;
    sort_in_team(team_, keys_, sorted);
    last_ = keys_[wanted_ - 1];
    return keys_;
  }

 private:
  /// The same on every thread.
  KLOSS_INLINE int count() const {
    team_.team_barrier();
    const int value = *count_;
    team_.team_barrier();
    return value;
  }

  const Team& team_;
  SortKey* keys_;
  int* count_;
  int wanted_;
  int capacity_;
  SortKey last_;
};

/// With less room than 512 keys, a small k would sort more often.
inline int top_capacity(int count) {
  return std::max(512, 2 * static_cast<int>(std::bit_ceil(static_cast<unsigned>(count))));
}

inline int top_scratch_bytes(int count) {
  return (top_capacity(count) + 1) * static_cast<int>(sizeof(SortKey));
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
    LeastKeys<Team> least(team, job.count, capacity, job.first ? nullptr : best);
    with_storage(job.block.student.type, [&]<class T>(T) {
      for (int index = 0; index < tiling.slices; ++index) offer_slice<T>(team, index, least);
    });
    const SortKey* const keys = least.prune();
    for (int i = team.team_rank(); i < job.count; i += team.team_size()) best[i] = keys[i];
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
    LeastKeys<Team> least(team, count, capacity, first);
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
