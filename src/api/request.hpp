// One call's arguments, from any front end and not yet checked.
#pragma once

#include "kloss/arguments.hpp"
#include "kloss/kloss.h"

namespace kloss::detail {

enum class Verb { forward_backward, forward, backward };

/// Stored `values`, or else a layer.
struct Source {
  Input values;
  Linear layer;
  bool probabilities = false;

  bool is_linear() const { return layer.hidden || layer.weight || layer.bias; }
  const Input& with_rows() const { return is_linear() ? layer.hidden : values; }
  std::int64_t width() const { return is_linear() ? layer.weight.extent[0] : values.extent[1]; }
};

/// What the verb does not take is absent.
struct Request {
  Verb verb;
  Source logits{};
  Source teacher{};  ///< in place of Targets::teacher
  /// In place of Objective::beta, which cannot come as near to 1 as Python's.
  double beta = Objective{}.beta;
  Targets targets{};
  Objective objective{};
  Outputs outputs{};
  Output saved{};
  Upstream upstream{};
  Destination gradient{};
  LinearGradient layer_gradient{};
};

/// The same as the C API takes it.
struct CRequest {
  kloss_source logits;
  kloss_source teacher;
  kloss_targets targets;
  kloss_objective objective;
  kloss_outputs outputs;
  kloss_output saved;
  kloss_upstream upstream;
  kloss_gradient gradient;
};

// Each is null for a number that is no enumerator.

constexpr const char* name_of(Verb verb) {
  switch (verb) {
    case Verb::forward_backward: return "forward_backward";
    case Verb::forward: return "forward";
    case Verb::backward: return "backward";
  }
  return nullptr;
}

constexpr const char* name_of(Reduction reduction) {
  switch (reduction) {
    case Reduction::none: return "none";
    case Reduction::sum: return "sum";
    case Reduction::mean: return "mean";
  }
  return nullptr;
}

}  // namespace kloss::detail
