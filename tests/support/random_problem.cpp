#include "support/random_problem.hpp"

#include <numbers>

#include "rows/slicing.hpp"

namespace kloss::test {

double Random::normal() {
  const double radius = std::sqrt(-2 * std::log(1 - uniform(0, 1)));
  return radius * std::cos(uniform(0, 2 * std::numbers::pi));
}

std::vector<double> Random::vector(std::size_t size, double low, double high) {
  std::vector<double> values(size);
  for (double& value : values) value = uniform(low, high);
  return values;
}

Matrix Random::matrix(std::size_t rows, std::size_t columns, double spread) {
  Matrix result(rows, columns);
  for (double& value : result.values) value = spread * normal();
  return result;
}

std::vector<std::int64_t> Random::labels(std::size_t rows, std::size_t vocab_size) {
  std::vector<std::int64_t> values(rows);
  for (auto& label : values) {
    label = chance(0.2) ? static_cast<std::int64_t>(vocab_size) - 1 : below(vocab_size);
  }
  return values;
}

reference::Transform Random::transform(std::size_t rows, std::vector<double>& row_temperatures) {
  reference::Transform result;
  if (chance(0.3)) result.scale = uniform(0.1, 2);
  if (chance(0.25)) result.softcap = pick({1.0, 5.0, 30.0, 50.0, 1000.0});
  if (chance(0.3)) result.temperature = uniform(0.5, 4);
  if (result.temperature > 2) {
    for (std::size_t row = 0; row < rows; ++row)
      row_temperatures.push_back(result.temperature / static_cast<double>(1 + row % 4));
    result.temperature = 1;
  }
  return result;
}

Matrix Random::logits(std::size_t rows, std::size_t vocab_size, std::size_t padding) {
  Matrix result = matrix(rows, vocab_size + padding, pick({0.01, 1.0, 3.0, 10.0}));
  const double shift = pick({0.0, 0.0, -20.0, 100.0});
  const double masked = pick({0.0, 0.0, 0.0, 0.0, 0.1});
  for (std::size_t row = 0; row < rows; ++row) {
    for (std::size_t j = 0; j < result.columns; ++j) {
      double& x = result(row, j);
      x = j >= vocab_size ? pick({nan, inf, 6e4}) : chance(masked) ? -inf : x + shift;
    }
  }
  return result;
}

void Random::add_labels(Problem& problem, std::size_t vocab_size) {
  auto& values = problem.labels.emplace(labels(problem.logits.rows, vocab_size));
  problem.ignore_index = pick<std::int64_t>({-100, -100, -1, 0});
  for (auto& label : values) {
    if (chance(0.15)) label = problem.ignore_index;
  }
  problem.weights[reference::cross_entropy] = pick({1.0, 1.0, 1.0, 0.3, 0.0});
  if (chance(0.15)) problem.weights[reference::log_prob] = uniform(-1, 1);
  if (chance(0.35)) problem.label_smoothing = pick({0.1, 0.5, 1.0});
  if (chance(0.25)) {
    problem.class_weights = vector(vocab_size, 0.1, 2);
    problem.class_weights[below(vocab_size)] = 0;
  }
}

void Random::choose_divergence(Problem& problem) {
  problem.divergence = divergences[below(std::size(divergences))];
  problem.weights[reference::divergence] = pick({1.0, 1.0, 4.0, 0.25, 0.0});
  problem.beta = pick({0.5, 0.5, 0.1, 0.9, 0.999, 0.0, 1.0});
}

void Random::add_teacher(Problem& problem, std::size_t vocab_size) {
  choose_divergence(problem);
  if (chance(0.3)) problem.distillation_temperature = pick({0.5, 2.0, 3.0});
  problem.teacher = logits(problem.logits.rows, vocab_size, pick({0, 0, 5, 16}));
  if (problem.teacher.columns > vocab_size) problem.vocab_size = vocab_size;
  problem.teacher_is_probabilities = chance(0.25);
  if (!problem.teacher_is_probabilities) {
    problem.teacher_transform = transform(problem.logits.rows, problem.teacher_row_temperatures);
    return;
  }
  if (vocab_size % 2 == 0)
    problem.teacher_transform.temperature = 1 / problem.distillation_temperature;
  const double zeros = pick({0.0, 0.0, 0.3});
  for (std::size_t row = 0; row < problem.teacher.rows; ++row) {
    for (std::size_t j = 0; j < vocab_size; ++j) {
      problem.teacher(row, j) = chance(zeros) ? 0 : std::exp(2 * normal() - 4);
    }
  }
}

void Random::add_reduction(Problem& problem) {
  using reference::Reduction;
  const std::size_t rows = problem.logits.rows;
  problem.reduction = pick({Reduction::mean, Reduction::mean, Reduction::sum, Reduction::none});
  const bool reduces = problem.reduction != Reduction::none;
  if (reduces && chance(0.3)) problem.divisor = pick({37.0, 1024.0, 2.5, 0.0});
  if (chance(0.4)) problem.upstream = vector(reduces ? 1 : rows, -2, 2);
  if (!chance(0.25)) return;
  for (int term = 0; term < reference::term_count; ++term) {
    if (problem.has(static_cast<reference::Term>(term)) && chance(0.5)) {
      problem.row_upstream[term] = vector(rows, -2, 2);
    }
  }
}

Problem Random::problem(std::size_t rows, std::size_t vocab_size, bool teacher) {
  Problem problem;
  const std::size_t padding = pick({0, 0, 0, 1, 7, 100});
  problem.logits = logits(rows, vocab_size, padding);
  if (padding > 0) problem.vocab_size = vocab_size;
  problem.transform = transform(rows, problem.row_temperatures);
  if (chance(teacher ? 0.5 : 0.9)) add_labels(problem, vocab_size);
  if (teacher) add_teacher(problem, vocab_size);
  if (chance(0.35)) problem.weights[reference::z_loss] = pick({1e-4, 0.01, 1.0});
  if (chance(0.15)) problem.weights[reference::log_sum_exp] = uniform(-1, 1);
  if (chance(0.25)) problem.weights[reference::entropy] = uniform(-1, 1);
  if (chance(0.3)) problem.row_weights = vector(rows, -1, 2);
  if (chance(0.3)) {
    for (std::size_t row = 0; row < rows; ++row) {
      problem.mask.push_back(chance(0.7));
      if (!problem.mask.back()) problem.logits(row, below(vocab_size)) = nan;
    }
  }
  add_reduction(problem);
  return problem;
}

Placement Random::placement() {
  if (chance(0.4)) return {.guard_end = chance(0.5)};
  return {below(9), pick({0, 1, 3, 8, 24}), chance(0.5)};
}

Layout Random::layout() {
  Layout result{
      .type = logit_types[below(3)],
      .index_type = pick({Type::int32, Type::int64}),
      .path = pick({Path::fused, Path::fused, Path::forward_then_backward, Path::forward_only}),
      .write = pick({Write::separate, Write::in_place, Write::accumulate}),
      .all_outputs = chance(0.5),
      .scalars_in_memory = chance(0.5),
      .logits = placement(),
      .vectors = placement()};
  if (chance(0.35)) result.teacher_type = logit_types[below(3)];
  result.teacher = chance(0.5) ? result.logits : placement();
  result.gradient = chance(0.5) ? result.logits : placement();
  return result;
}

reference::Linear Random::layer(std::size_t rows, std::size_t width, std::size_t features) {
  reference::Linear result{matrix(rows, features, 1),
                           matrix(width, features, 2 / std::sqrt(features))};
  for (auto* values : {&result.hidden.values, &result.weight.values}) {
    for (double& value : *values) value = std::round(16 * value) / 16;
  }
  return result;
}

void Random::replace_by_layer(Problem& problem, Matrix& logits, std::size_t vocab_size,
                              std::size_t features, std::optional<reference::Linear>& made) {
  made = layer(logits.rows, logits.columns, features);
  if (chance(0.4)) made->bias = layer(logits.columns, 0, 1).hidden.values;
  made->round_logits = chance(0.3);
  for (std::size_t j = vocab_size; j < logits.columns; ++j) made->weight(j, 0) = nan;
  for (std::size_t row = 0; row < problem.mask.size(); ++row) {
    if (!problem.mask[row]) made->hidden(row, 0) = nan;
  }
  logits = {};
}

Problem Random::linear_problem(std::size_t rows, std::size_t vocab_size) {
  const bool teacher = chance(0.6);
  Problem result = problem(rows, vocab_size, teacher);
  const auto features = [&] { return pick({1, 3, 8, 16, 21}); };
  if (teacher && !result.teacher_is_probabilities && chance(0.7)) {
    replace_by_layer(result, result.teacher, vocab_size, features(), result.teacher_linear);
  }
  if (!result.teacher_linear || chance(0.7))
    replace_by_layer(result, result.logits, vocab_size, features(), result.linear);
  return result;
}

Problem Random::exponentials_problem(std::size_t rows, std::size_t vocab_size) {
  Problem result = problem(rows, vocab_size, false);
  replace_by_layer(result, result.logits, vocab_size, pick({8, 16, 16, 72}), result.linear);
  if (chance(0.5)) return result;

  // Feature 1 lifts or lowers one column, which may be the label's, and feature 2 all of them.
  reference::Linear& made = *result.linear;
  const int column = below(vocab_size);
  for (std::size_t j = 0; j < vocab_size; ++j) {
    made.weight(j, 1) = static_cast<int>(j) == column ? 1 : 0;
    made.weight(j, 2) = 1;
  }
  const double most = pick({10.0, 40.0, 60.0, 300.0});
  for (std::size_t row = 0; row < rows; ++row) {
    made.hidden(row, 1) = pick({0.0, most, -most});
    made.hidden(row, 2) = pick({0.0, 0.0, 1024.0, -1024.0});
    if (result.labels && chance(0.4)) result.labels->at(row) = column;
  }
  if (!made.bias.empty() && chance(0.3)) made.bias[below(vocab_size)] = -inf;
  return result;
}

std::pair<Problem, Layout> Random::linear_case(bool produced, std::size_t rows,
                                               std::size_t vocab_size,
                                               std::initializer_list<double> budgets) {
  Problem made =
      produced ? exponentials_problem(rows, vocab_size) : linear_problem(rows, vocab_size);
  Layout placed = produced ? exponentials_layout() : linear_layout();
  placed.budget = pick(budgets);
  return {std::move(made), placed};
}

std::pair<Problem, Layout> Random::distances_case(std::size_t rows, std::size_t vocab_size) {
  Problem result = problem(rows, vocab_size, true);
  const auto replace = [&](Matrix& logits, std::optional<reference::Linear>& made) {
    replace_by_layer(result, logits, vocab_size, pick({8, 16, 72}), made);
    made->bias.clear();
    made->round_logits = false;
    // The logits are then multiples of 1/64, which float16 holds up to 32.
    for (auto* values : {&made->hidden.values, &made->weight.values}) {
      for (double& value : *values) value = std::round(8 * value) / 8;
    }
  };
  if (!result.teacher_is_probabilities && chance(0.7))
    replace(result.teacher, result.teacher_linear);
  replace(result.logits, result.linear);
  result.transform.softcap.reset();
  if (result.teacher_linear) result.teacher_transform.softcap.reset();
  result.row_temperatures.clear();
  result.teacher_row_temperatures.clear();
  if (result.reduction == reference::Reduction::none) {
    result.reduction = reference::Reduction::sum;
    result.upstream.resize(std::min<std::size_t>(result.upstream.size(), 1));
  }
  Layout placed = exponentials_layout();
  placed.path = Path::fused;
  placed.all_outputs = false;
  placed.kept.reset();
  if (result.teacher_linear) {
    placed.teacher_type.reset();
    placed.teacher = placed.logits;
  }
  return {std::move(result), placed};
}

Layout Random::exponentials_layout() {
  Layout result = linear_layout();
  result.type = Type::bfloat16;
  result.logits = {pick({0, 8}), pick({0, 8, 24}), chance(0.5)};
  result.kept = chance(0.5) ? std::optional(Type::bfloat16) : std::nullopt;
  return result;
}

Layout Random::linear_layout() {
  Layout result = layout();
  const double draw = uniform(0, 1);
  if (draw < 0.55) result.skip_dropped_rows = draw < 0.4;
  result.wide_gradients = chance(0.4);
  result.hidden_gradient = chance(0.85);
  result.weight_gradient = chance(0.85);
  if (chance(0.3)) result.kept = Type::float32;
  return result;
}

std::size_t slice_width(int bytes_per_column) {
  return detail::most_slice_columns(bytes_per_column);
}

std::vector<std::size_t> boundary_widths() {
  std::vector<std::size_t> widths{2, 50257};
  std::vector<std::size_t> boundaries{4, 8, 16, 32, 64, 256, 512, 1024, 4096, 8192};
  for (const int bytes : {2, 4, 6, 8}) boundaries.push_back(slice_width(bytes));
  for (const std::size_t boundary : boundaries) {
    widths.insert(widths.end(), {boundary - 1, boundary, boundary + 1});
  }
  return widths;
}

}  // namespace kloss::test
