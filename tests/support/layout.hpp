#pragma once

#include <ostream>

#include "kloss/reference.hpp"
#include "support/guarded_array.hpp"

namespace kloss::test {

using reference::Matrix;
using reference::Problem;

inline constexpr double inf = std::numeric_limits<double>::infinity();
inline constexpr double nan = std::numeric_limits<double>::quiet_NaN();
inline constexpr Type logit_types[] = {Type::float32, Type::bfloat16, Type::float16};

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
};

inline std::ostream& operator<<(std::ostream& stream, const Layout& layout) {
  const auto number = [](auto value) { return static_cast<int>(value); };
  return stream << "type " << number(layout.type) << ", path " << number(layout.path) << ", write "
                << number(layout.write) << ", all outputs " << layout.all_outputs << ", offset "
                << layout.logits.offset << ", gap " << layout.logits.gap;
}

}  // namespace kloss::test
