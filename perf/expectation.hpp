// Checks a benchmark's results before they are timed.
#pragma once

#include <stdexcept>
#include <string>

#include "kloss/kloss.hpp"
#include "kloss/reference.hpp"

namespace kloss::perf {

/// The options that the cases use.
inline reference::Problem problem_with(const Objective& objective) {
  reference::Problem problem{
      .label_smoothing = objective.label_smoothing,
      .divergence = static_cast<reference::Divergence>(objective.divergence),
      .distillation_temperature = objective.distillation_temperature.value_or(1)};
  problem.weights[reference::z_loss] = objective.z_weight;
  problem.weights[reference::entropy] = objective.entropy_weight;
  problem.transform.softcap = objective.transform.softcap;
  return problem;
}

inline reference::Format format_of(Type type) {
  if (type == Type::bfloat16) return reference::Format::bfloat16;
  return type == Type::float16 ? reference::Format::float16 : reference::Format::float32;
}

inline void expect(const std::string& what, const reference::Value* expected,
                   const std::vector<double>& actual, Type type = Type::float32) {
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (reference::matches(expected[i], actual[i], format_of(type))) continue;
    throw std::runtime_error(what + " differs from the reference at element " + std::to_string(i));
  }
}

}  // namespace kloss::perf
