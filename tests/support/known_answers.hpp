// Small cases with answers from closed forms or float64 PyTorch. Each stands for a kind of fault
// that loss kernels are known to have.
#pragma once

#include <string>

#include "support/layout.hpp"

namespace kloss::test {

struct KnownAnswer {
  std::string name;
  Problem problem;
  double loss;                     ///< summed, if the problem has no reduction
  std::vector<double> gradient{};  ///< its first elements
  Type type = Type::float32;
};

const std::vector<KnownAnswer>& known_answers();

/// The answers have seven digits.
inline reference::Value printed(double answer) { return {answer, 1e-6 * std::abs(answer) + 1e-7}; }

}  // namespace kloss::test
