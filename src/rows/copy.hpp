#pragma once

#include "backend/team_grid.hpp"
#include "rows/block.hpp"
#include "rows/live_rows.hpp"

namespace kloss::detail {

/// The rows of a matrix that `order` lists, or its first rows if `order` is null.
struct Rows {
  Matrix matrix;
  const int* order = nullptr;

  KLOSS_INLINE char* at(std::int64_t row, std::int64_t column) const {
    return matrix.at(order == nullptr ? row : order[row], column);
  }
};

/// Writes or adds factor * source to the target, rounding once. With a factor of 1 and equal types,
/// it copies the bits unchanged.
struct CopyJob {
  static constexpr const char* label = "kloss::copy";
  static constexpr bool chainable = true;
  /// The number of teams is capped, so that scaling in place costs one small launch if the factor
  /// turns out to be 1, which only the kernel can see.
  static constexpr std::int64_t most_teams = 2048;
  static constexpr int piece = 4096;  ///< the columns that a team takes at a time
  static constexpr int width = 8;     ///< and that a thread does

  Rows source;  ///< counts as all ones if it has no data
  Rows target;
  std::int64_t rows;
  std::int64_t columns;
  Number factors{};  ///< one for each row
  bool accumulate = false;
  /// If these are given, a row without a gradient counts as zeros, whatever it holds.
  const RowTask* tasks = nullptr;
  const Denominators* denominators = nullptr;
  /// If this is given, so does a row whose place is not among the `live` ones.
  const int* places = nullptr;
  LiveRows live{};

  static CopyJob zeros(const Rows& target, std::int64_t rows, std::int64_t columns) {
    return {{}, target, rows, columns, {.constant = 0}};
  }

  KLOSS_INLINE std::int64_t pieces_per_row() const { return divide_up(columns, piece); }
  KLOSS_INLINE std::int64_t pieces() const { return rows * pieces_per_row(); }
  TeamGrid teams() const { return {Least{}(pieces(), +most_teams)}; }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const bool in_place = source.matrix.data == target.matrix.data && tasks == nullptr;
    if (in_place && factors.vector.stride == 0 && static_cast<float>(factors.at(0)) == 1) return;
    for (std::int64_t index = team.league_rank(); index < pieces(); index += team.league_size()) {
      const std::int64_t row = index / pieces_per_row();
      const std::int64_t column = index % pieces_per_row() * piece;
      const auto count = static_cast<int>(Least{}(std::int64_t{piece}, columns - column));
      const bool zeros = (tasks != nullptr && !tasks[row].has_gradient(*denominators)) ||
                         (places != nullptr && places[row] >= live.count());
      const char* first = zeros || source.matrix.data == nullptr ? nullptr : source.at(row, column);
      with_storage(source.matrix.type, [&](auto from) {
        with_storage(target.matrix.type, [&](auto to) {
          copy(team, reinterpret_cast<const decltype(from)*>(first),
               reinterpret_cast<decltype(to)*>(target.at(row, column)), count,
               zeros ? 0 : static_cast<float>(factors.at(row)));
        });
      });
    }
  }

  /// 0 stays 0, even if the factor is infinite or NaN, so that an ignored row has no gradient.
  template <class Lanes>
  static KLOSS_INLINE Lanes scaled(const Lanes& values, float factor) {
    if (fabsf(factor) < infinity) return values * factor;
    keep_branch();
    return if_equal(values, 0, values, values * factor);
  }

  template <class Team, class From, class To>
  KLOSS_INLINE void copy(const Team& team, const From* from, To* to, int count,
                         float factor) const {
    const int wide = is_wide_aligned(from) && is_wide_aligned(to) ? count & -width : 0;
    for (int i = team.team_rank() * width; i < wide; i += team.team_size() * width) {
      Pack<float, width> values = 1;
      if (from != nullptr) values = unpack(load_wide<From, width>(from + i));
      if (factor != 1) values = scaled(values, factor);
      if (accumulate) values = values + unpack(load_wide<To, width>(to + i));
      store_wide(to + i, pack<To>(values));
    }
    for (int i = wide + team.team_rank(); i < count; i += team.team_size()) {
      float value = from == nullptr ? 1 : widen(from[i]);
      if (factor != 1) value = scaled(Single(value), factor).part[0];
      if (accumulate) value += widen(to[i]);
      to[i] = narrow<To>(value);
    }
  }
};

}  // namespace kloss::detail
