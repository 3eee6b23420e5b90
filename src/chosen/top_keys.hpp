// A team's selection of the likeliest among many columns.
#pragma once

#include "chosen/team_sort.hpp"
#include "kloss/half.hpp"

namespace kloss::detail {

/// A lower key is a likelier column or, among equals, a lower one. No two keys of a row are equal,
/// so the selection does not depend on the order in which they are offered.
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

/// The `wanted` least keys that a team has been offered. A key below the highest of those waits in
/// scratch, which is sorted and pruned when it is full: a few times, for a row in random order.
template <class Team>
class LeastKeys {
 public:
  /// `scratch` has room for one key more than `capacity`.
  KLOSS_INLINE LeastKeys(const Team& team, SortKey* scratch, int wanted, int capacity,
                         const SortKey* earlier)
      : team_(team),
        keys_(scratch),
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
        const int place = team_.increment(count_);
        if (place >= capacity_) break;
        keys_[place] = key;
      }
      if (count() <= capacity_) return;
    }
  }

  /// Returns the `wanted` least keys in rising order, filled up with `none`.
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

}  // namespace kloss::detail
