#pragma once

#include "support/random_problem.hpp"

namespace kloss::test {

/// One row of each kind that the known answers stand for, at any width, with labels.
inline Problem hard_rows(std::size_t width) {
  Random random(width);
  Problem problem{.logits = Matrix(0, width), .reduction = reference::Reduction::none};
  auto& labels = problem.labels.emplace();
  const auto add = [&](std::size_t label, auto value) {
    for (std::size_t j = 0; j < width; ++j) problem.logits.values.push_back(value(j));
    ++problem.logits.rows;
    labels.push_back(static_cast<std::int64_t>(label));
  };
  const std::size_t last = width - 1;
  const std::size_t some = random.below(width);
  const auto spike = [&](std::size_t at, double top, double rest) {
    return [=](std::size_t j) { return j == at ? top : rest; };
  };

  add(some, spike(some, 3, -inf));
  add(last, spike(last, 3, -inf));
  add(last, spike(0, 3, -inf));  // an infinite loss with a finite gradient
  add(some, spike(0, 3e7, 3e7));
  add(0, spike(last, -3e38, 3e38));
  add(last, spike(0, -300, -300));
  add(last, spike(last, -200, 0));
  // Each other column adds just under half a unit in the last place to the maximum's 1.
  add(0, spike(0, 16.65, 0));
  add(some, [&](std::size_t j) { return j < width / 2 ? -3.38e38 : random.normal(); });
  add(some,
      [&](std::size_t j) { return 4.0 * static_cast<double>(j) / static_cast<double>(width); });
  add(some, [&](std::size_t j) { return j == some || j == last ? 1 : 0; });  // a tie for argmax
  add(0, spike(some, nan, 0));
  add(0, spike(last, inf, 0));
  add(0, spike(0, -inf, -inf));
  add(0, spike(some, nan, -inf));
  labels.back() = problem.ignore_index;
  return problem;
}

}  // namespace kloss::test
