#pragma once

#include <algorithm>
#include <ostream>

#include "kloss/reference.hpp"
#include "support/guarded_array.hpp"

namespace kloss::test {

using reference::Matrix;
using reference::Problem;

inline constexpr double inf = std::numeric_limits<double>::infinity();
inline constexpr double nan = std::numeric_limits<double>::quiet_NaN();
inline constexpr Type logit_types[] = {Type::float32, Type::bfloat16, Type::float16};

inline std::size_t rows_of(const Problem& problem) {
  return problem.linear ? problem.linear->hidden.rows : problem.logits.rows;
}
inline std::size_t width_of(const Problem& problem) {
  return problem.linear ? problem.linear->weight.rows : problem.logits.columns;
}

enum class Path { fused, forward_then_backward, forward_only };
enum class Write { separate, in_place, accumulate };

/// How a problem is stored and handed to the library. No result should depend on it.
struct Layout {
  Type type = Type::float32;
  std::optional<Type> teacher_type{};  ///< the student's by default
  Type index_type = Type::int64;
  Path path = Path::fused;
  Write write = Write::separate;
  /// Without, only the loss is asked for, so the statistics hold no more than the objective needs.
  bool all_outputs = true;
  bool scalars_in_memory = false;  ///< the divisor and the upstream gradient
  Placement logits{};
  Placement teacher{};
  Placement gradient{};
  Placement vectors{};
  bool moments = false;  ///< are asked for too

  // For linear sources.
  std::optional<double> budget{};  ///< from 0, the least, to 1, for one block
  std::optional<bool> skip_dropped_rows{};
  bool wide_gradients = false;  ///< float32, whatever the type
  bool hidden_gradient = true;
  bool weight_gradient = true;
  bool partial_hidden = false;
  std::optional<Type> kept{};              ///< from forward to backward
  std::optional<std::size_t> kept_rows{};  ///< all by default

  /// The most parts in which the weight's gradient can be summed. None has fewer than 8 rows,
  /// unless so few are kept.
  int parts(std::size_t rows) const {
    if (kept_rows) return 16;
    return budget.value_or(1) == 1
               ? 1
               : static_cast<int>(std::clamp<std::size_t>((rows + 7) / 8, 1, 16));
  }
  Type gradient_type() const { return wide_gradients ? Type::float32 : type; }
};

/// Only `forward` finds a top-k.
inline bool finds_top_k(const Problem& problem, const Layout& layout) {
  return problem.top_count > 0 && layout.path != Path::fused;
}

inline std::ostream& operator<<(std::ostream& stream, const Layout& layout) {
  const auto number = [](auto value) { return static_cast<int>(value); };
  return stream << "type " << number(layout.type) << ", path " << number(layout.path) << ", write "
                << number(layout.write) << ", all outputs " << layout.all_outputs << ", offset "
                << layout.logits.offset << ", gap " << layout.logits.gap << ", budget "
                << layout.budget.value_or(-1) << ", skip "
                << (layout.skip_dropped_rows ? number(*layout.skip_dropped_rows) : -1) << ", wide "
                << layout.wide_gradients << ", kept " << (layout.kept ? number(*layout.kept) : -1);
}

}  // namespace kloss::test
