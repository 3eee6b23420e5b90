#include "support/stored_problem.hpp"

#include <gtest/gtest.h>

#include <algorithm>

namespace kloss::test {
namespace {

template <class T>
T& term_of(Terms<T>& terms, int term) {
  return *std::array{&terms.cross_entropy, &terms.z_loss,  &terms.log_sum_exp,
                     &terms.log_prob,      &terms.entropy, &terms.divergence}
              .at(term);
}

Transform convert(const reference::Transform& transform) {
  Transform result{static_cast<float>(transform.scale), std::nullopt,
                   static_cast<float>(transform.temperature)};
  if (transform.softcap) result.softcap = static_cast<float>(*transform.softcap);
  return result;
}

bool same(const std::vector<double>& a, const std::vector<double>& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](double x, double y) {
    return (x == y && std::signbit(x) == std::signbit(y)) || (std::isnan(x) && std::isnan(y));
  });
}

}  // namespace

bool Observed::operator==(const Observed& other) const {
  return same(loss, other.loss) && std::equal(rows.begin(), rows.end(), other.rows.begin(), same) &&
         std::equal(reduced.begin(), reduced.end(), other.reduced.begin(), same) &&
         argmax == other.argmax && count == other.count && same(gradient, other.gradient) &&
         same(hidden_gradient, other.hidden_gradient) &&
         same(weight_gradient, other.weight_gradient) && same(bias_gradient, other.bias_gradient) &&
         same(log_probs, other.log_probs) && same(mean_logit, other.mean_logit) &&
         same(log_sum_squares, other.log_sum_squares) && top_ids == other.top_ids &&
         same(top_log_probs, other.top_log_probs);
}

double former_gradient(std::size_t index) { return (static_cast<double>(index % 7) - 3) / 64; }

StoredProblem::StoredProblem(Memory memory, const Problem& problem, const Layout& layout)
    : memory_(memory), layout_(layout), rows_(rows_of(problem)) {
  problem.linear ? store_linear(*problem.linear) : store_logits(problem);
  if (layout_.path == Path::forward_then_backward) {
    const std::size_t chosen =
        problem.among.columns > 0 ? problem.among.columns + 1 : problem.ids.columns;
    saved_ = GuardedArray(memory_, Type::float32, {rows_, saved_width + chosen}, {},
                          {.offset = layout_.vectors.offset});
    saved = saved_.array();
  }
  store_targets(problem);
  store_objective(problem);
  store_outputs(problem);
  store_upstream(problem);
  store_chosen(problem);
}

Input StoredProblem::input(Type type, const Shape& shape, const std::vector<double>& values,
                           const Placement& placement) {
  return inputs_.emplace_back(memory_, type, shape, values, placement).array();
}

template <class T>
Input StoredProblem::row_input(Type type, const std::vector<T>& values) {
  if (values.empty()) return {};
  return input(type, {rows_}, {values.begin(), values.end()}, layout_.vectors);
}

Output StoredProblem::output(std::vector<double>& result, Type type, const Shape& shape) {
  outputs_.emplace_back(GuardedArray(memory_, type, shape, {}, layout_.vectors), &result);
  return outputs_.back().first.array();
}

Destination StoredProblem::destination(std::vector<double>& result, Type type, const Shape& shape) {
  const bool accumulate = layout_.write == Write::accumulate;
  std::vector<double> former(accumulate ? shape[0] * (shape.size() > 1 ? shape[1] : 1) : 0);
  for (std::size_t i = 0; i < former.size(); ++i) former[i] = former_gradient(i);
  const Placement placement = shape.size() > 1 ? layout_.gradient : Placement{};
  outputs_.emplace_back(GuardedArray(memory_, type, shape, former, placement), &result);
  const Output& array = outputs_.back().first.array();
  return accumulate ? add_to(array) : array;
}

void StoredProblem::store_logits(const Problem& problem) {
  const Shape shape{rows_, problem.logits.columns};
  const bool differentiates = layout_.path != Path::forward_only;
  if (differentiates && layout_.write == Write::in_place) {
    const GuardedArray both(memory_, layout_.type, shape, problem.logits.values, layout_.logits);
    outputs_.emplace_back(both, &observed_->gradient);
    logits = Input(both.array());
    gradient = both.array();
  } else {
    logits = input(layout_.type, shape, problem.logits.values, layout_.logits);
    if (differentiates) gradient = destination(observed_->gradient, layout_.type, shape);
  }
}

Linear StoredProblem::store_layer(const reference::Linear& layer, Type type,
                                  const Placement& placement) {
  const auto matrix = [&](const Matrix& values) {
    return input(type, {values.rows, values.columns}, values.values, placement);
  };
  Linear linear{matrix(layer.hidden), matrix(layer.weight), {}, layer.round_logits};
  if (layer.bias.empty()) return linear;
  linear.bias = input(
      layout_.wide_gradients ? Type::float32 : type, {layer.weight.rows},
      {layer.bias.begin(), layer.bias.begin() + static_cast<std::ptrdiff_t>(layer.weight.rows)},
      {.offset = placement.offset});
  return linear;
}

void StoredProblem::store_linear(const reference::Linear& layer) {
  logits = store_layer(layer, layout_.type, layout_.logits);
  if (layout_.path == Path::forward_only) return;
  const Type type = layout_.gradient_type();
  const std::size_t width = layer.weight.rows;
  const std::size_t features = layer.weight.columns;
  if (layout_.kept && layout_.path == Path::forward_then_backward) {
    kept_ = GuardedArray(memory_, *layout_.kept,
                         {layout_.kept_rows.value_or(rows_), width + -width % 8}, {}, {.gap = 8});
    std::get<Linear>(logits).kept = kept_.array();
  }
  LinearGradient each{.partial_hidden = layout_.partial_hidden};
  if (layout_.hidden_gradient)
    each.hidden = destination(observed_->hidden_gradient, type, {rows_, features});
  if (layout_.weight_gradient)
    each.weight = destination(observed_->weight_gradient, type, {width, features});
  if (!layer.bias.empty()) each.bias = destination(observed_->bias_gradient, type, {width});
  gradient = each;
}

void StoredProblem::store_targets(const Problem& problem) {
  if (problem.labels) {
    targets.labels = input(layout_.index_type, {rows_},
                           {problem.labels->begin(), problem.labels->end()}, layout_.vectors);
  }
  if (problem.teacher_linear) {
    targets.teacher = store_layer(*problem.teacher_linear,
                                  layout_.teacher_type.value_or(layout_.type), layout_.teacher);
  } else if (problem.has(reference::divergence) && problem.ids.columns == 0) {
    const Input teacher =
        input(layout_.teacher_type.value_or(layout_.type), {rows_, problem.teacher.columns},
              problem.teacher.values, layout_.teacher);
    targets.teacher =
        problem.teacher_is_probabilities ? Teacher(Probabilities{teacher}) : Teacher(teacher);
  }
  targets.mask =
      row_input(layout_.index_type == Type::int64 ? Type::boolean : Type::int32, problem.mask);
  targets.row_weights = row_input(Type::float32, problem.row_weights);
  if (!problem.class_weights.empty()) {
    targets.class_weights =
        input(Type::float32, {problem.class_weights.size()}, problem.class_weights,
              {layout_.vectors.offset, 0, layout_.vectors.guard_end});
  }
  targets.ignore_index = problem.ignore_index;
  targets.skip_dropped_rows = layout_.skip_dropped_rows;
}

void StoredProblem::store_objective(const Problem& problem) {
  const auto weight = [&](reference::Term term) {
    return static_cast<float>(problem.weights[term]);
  };
  objective = {.label_weight = weight(reference::cross_entropy),
               .label_smoothing = static_cast<float>(problem.label_smoothing),
               .z_weight = weight(reference::z_loss),
               .log_sum_exp_weight = weight(reference::log_sum_exp),
               .log_prob_weight = weight(reference::log_prob),
               .entropy_weight = weight(reference::entropy),
               .divergence = static_cast<Divergence>(problem.divergence),
               .divergence_weight = weight(reference::divergence),
               .beta = static_cast<float>(problem.beta),
               .transform = convert(problem.transform),
               .teacher_transform = convert(problem.teacher_transform),
               .vocab_size = problem.vocab_size,
               .reduction = static_cast<Reduction>(problem.reduction)};
  objective.transform.row_temperatures = row_input(Type::float32, problem.row_temperatures);
  objective.teacher_transform.row_temperatures =
      row_input(Type::float32, problem.teacher_row_temperatures);
  if (problem.distillation_temperature != 1)
    objective.distillation_temperature = static_cast<float>(problem.distillation_temperature);
  if (!problem.divisor) return;
  const Type type =
      *problem.divisor == std::floor(*problem.divisor) && std::abs(*problem.divisor) < 1e9
          ? layout_.index_type
          : Type::float32;
  objective.divisor = layout_.scalars_in_memory ? Factor(input(type, {}, {*problem.divisor}, {}))
                                                : Factor(*problem.divisor);
}

void StoredProblem::store_outputs(const Problem& problem) {
  const bool reduces = problem.reduction != reference::Reduction::none;
  outputs.loss = output(observed_->loss, Type::float32, reduces ? Shape{} : Shape{rows_});
  if (!layout_.all_outputs) return;
  for (int term = 0; term < reference::term_count; ++term) {
    if (!problem.has(static_cast<reference::Term>(term))) continue;
    term_of(outputs.rows, term) = output(observed_->rows[term], Type::float32, {rows_});
    if (reduces)
      term_of(outputs.reduced, term) = output(observed_->reduced[term], Type::float32, {});
  }
  outputs.argmax = output(observed_->argmax, layout_.index_type, {rows_});
  outputs.count = output(observed_->count, layout_.index_type, {});
}

void StoredProblem::store_upstream(const Problem& problem) {
  if (problem.upstream.size() > 1) {
    upstream.loss = row_input(Type::float32, problem.upstream);
  } else if (!problem.upstream.empty()) {
    upstream.loss = layout_.scalars_in_memory
                        ? Factor(input(Type::float32, {}, problem.upstream, {}))
                        : Factor(problem.upstream[0]);
  }
  for (int term = 0; term < reference::term_count; ++term) {
    term_of(upstream.rows, term) = row_input(Type::float32, problem.row_upstream[term]);
  }
}

void StoredProblem::store_chosen(const Problem& problem) {
  if (layout_.moments) {
    outputs.mean_logit = output(observed_->mean_logit, Type::float32, {rows_});
    outputs.log_sum_squares = output(observed_->log_sum_squares, Type::float32, {rows_});
  }
  if (finds_top_k(problem, layout_)) {
    const Shape shape{rows_, problem.top_count};
    outputs.top_ids = output(observed_->top_ids, layout_.index_type, shape);
    outputs.top_log_probs = output(observed_->top_log_probs, Type::float32, shape);
  }
  if (const auto& among = problem.among; among.columns > 0) {
    targets.among = input(layout_.index_type, {rows_, among.columns},
                          {among.values.begin(), among.values.end()}, layout_.vectors);
  }
  if (problem.ids.columns == 0) return;
  const Shape shape{rows_, problem.ids.columns};
  targets.ids = input(layout_.index_type, shape,
                      {problem.ids.values.begin(), problem.ids.values.end()}, layout_.vectors);
  if (problem.teacher_log_probs.columns > 0) {
    targets.teacher_log_probs = input(layout_.teacher_type.value_or(Type::float32), shape,
                                      problem.teacher_log_probs.values, layout_.teacher);
    objective.tail = static_cast<Tail>(problem.tail);
    objective.tail_floor = problem.tail_floor;
  }
  if (layout_.all_outputs || !targets.teacher_log_probs)
    outputs.log_probs = output(observed_->log_probs, Type::float32, shape);
  if (problem.log_probs_upstream.columns > 0) {
    upstream.log_probs =
        input(Type::float32, shape, problem.log_probs_upstream.values, layout_.vectors);
  }
}

void StoredProblem::call(Context& context) const {
  if (layout_.path == Path::fused) {
    return forward_backward(context, logits, targets, objective, outputs, gradient, upstream);
  }
  forward(context, logits, targets, objective, outputs, saved);
  if (layout_.path == Path::forward_only) return;
  backward(context, logits, targets, objective, saved, upstream, gradient);
}

Observed StoredProblem::observe() const {
  for (const GuardedArray& array : inputs_) EXPECT_TRUE(array.untouched()) << "an input changed";
  for (const auto& [array, result] : outputs_) *result = array.read();
  if (saved_) saved_.read();
  if (kept_) kept_.read();
  return *observed_;
}

bool StoredProblem::outputs_untouched() const {
  return saved_.untouched() && std::all_of(outputs_.begin(), outputs_.end(),
                                           [](const auto& each) { return each.first.untouched(); });
}

}  // namespace kloss::test
