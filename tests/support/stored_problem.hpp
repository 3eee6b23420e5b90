#pragma once

#include <memory>
#include <utility>

#include "support/layout.hpp"

namespace kloss::test {

/// What the library wrote. A vector is empty if it was not asked for.
struct Observed {
  std::vector<double> loss;
  reference::Terms<std::vector<double>> rows;
  reference::Terms<std::vector<double>> reduced;
  std::vector<double> argmax;
  std::vector<double> count;
  std::vector<double> gradient;
  std::vector<double> hidden_gradient;
  std::vector<double> weight_gradient;
  std::vector<double> bias_gradient;
  std::vector<double> log_probs;
  std::vector<double> mean_logit;
  std::vector<double> log_sum_squares;
  std::vector<double> top_ids;
  std::vector<double> top_log_probs;

  /// Compares bits, except that all NaN are alike.
  bool operator==(const Observed& other) const;
};

/// What element `index` of a gradient holds before it is added to.
double former_gradient(std::size_t index);

/// A problem in guarded arrays. The arguments are open to change before a call.
class StoredProblem {
 public:
  StoredProblem(Memory memory, const Problem& problem, const Layout& layout = {});

  /// Makes the calls of the layout's path.
  void call(Context& context) const;
  /// Also fails the test if an input has changed.
  Observed observe() const;
  bool outputs_untouched() const;

  Logits logits;
  Targets targets;
  Objective objective;
  Outputs outputs;
  Upstream upstream;
  Gradient gradient;
  Output saved;

 private:
  using Shape = std::vector<std::size_t>;

  void store_logits(const Problem& problem);
  Linear store_layer(const reference::Linear& layer, Type type, const Placement& placement);
  void store_linear(const reference::Linear& layer);
  void store_targets(const Problem& problem);
  void store_objective(const Problem& problem);
  void store_outputs(const Problem& problem);
  void store_upstream(const Problem& problem);
  void store_chosen(const Problem& problem);

  Input input(Type type, const Shape& shape, const std::vector<double>& values,
              const Placement& placement);
  template <class T>
  Input row_input(Type type, const std::vector<T>& values);
  Output output(std::vector<double>& result, Type type, const Shape& shape);
  Destination destination(std::vector<double>& result, Type type, const Shape& shape);

  Memory memory_;
  Layout layout_;
  std::size_t rows_;
  std::vector<GuardedArray> inputs_;
  /// Each output, and the member of `observed_` that it is read into.
  std::vector<std::pair<GuardedArray, std::vector<double>*>> outputs_;
  std::unique_ptr<Observed> observed_ = std::make_unique<Observed>();
  GuardedArray saved_;
  GuardedArray kept_;
};

}  // namespace kloss::test
