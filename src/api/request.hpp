// One call's arguments, from any front end and not yet checked.
#pragma once

#include "kloss/arguments.hpp"
#include "kloss/kloss.h"
#include "rows/block.hpp"

namespace kloss::detail {

enum class Verb { forward_backward, forward, backward, token_loss };

/// Stored `values`, or else a layer.
struct Source {
  Input values;
  Linear layer;
  bool probabilities = false;

  bool is_linear() const { return layer.hidden || layer.weight || layer.bias; }
  const Input& with_rows() const { return is_linear() ? layer.hidden : values; }
  std::int64_t width() const { return is_linear() ? layer.weight.extent[0] : values.extent[1]; }
};

/// The arguments that the verb does not take are absent.
struct Request {
  Verb verb;
  Source logits{};
  Source teacher{};  ///< in place of Targets::teacher
  Targets targets{};
  Objective objective{};
  Outputs outputs{};
  Output saved{};
  Upstream upstream{};
  Destination gradient{};
  LinearGradient layer_gradient{};
  TokenFunction function{};
  /// False if `backward` will have upstream gradients only for the terms that are outputs here.
  bool saves_all_terms = true;

  bool has_term_upstream() const {
    bool found = static_cast<bool>(upstream.log_probs);
    for_each_term([&](const Input& array) { found = found || array; }, upstream.rows);
    return found;
  }
  Work work() const { return {verb != Verb::backward, verb != Verb::forward}; }
};

/// The same arguments in the C API's structs.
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

// Each of these returns null for a number that is not an enumerator.

constexpr const char* name_of(Verb verb) {
  switch (verb) {
    case Verb::forward_backward: return "forward_backward";
    case Verb::forward: return "forward";
    case Verb::backward: return "backward";
    case Verb::token_loss: return "token_loss";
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
