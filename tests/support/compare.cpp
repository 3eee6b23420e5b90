#include "support/compare.hpp"

#include <iomanip>
#include <sstream>

#include "support/budget.hpp"

namespace kloss::test {

namespace {

bool reads_only_ids(const Problem& problem, const Layout& layout) {
  bool has_more = layout.all_outputs || layout.moments || finds_top_k(problem, layout) ||
                  layout.path == Path::forward_then_backward ||
                  problem.log_probs_upstream.columns > 0;
  for (int term = 0; term < reference::term_count; ++term) {
    has_more |= !problem.row_upstream[term].empty() ||
                (term != reference::divergence && problem.weights[term] != 0 &&
                 problem.has(static_cast<reference::Term>(term)));
  }
  return problem.linear && problem.teacher_log_probs.columns > 0 &&
         problem.tail == reference::Tail::renormalize && !has_more;
}

}  // namespace

Problem rounded(Problem problem, const Layout& layout) {
  problem.reads_only_ids = reads_only_ids(problem, layout);
  const auto round_all = [](std::vector<double>& values, Type type) {
    for (double& value : values) value = reference::round_to(format_of(type), value);
  };
  round_all(problem.logits.values, layout.type);
  round_all(problem.teacher.values, layout.teacher_type.value_or(layout.type));
  round_all(problem.teacher_log_probs.values, layout.teacher_type.value_or(Type::float32));
  const auto round_layer = [&](reference::Linear& layer, Type type) {
    for (auto* values : {&layer.hidden.values, &layer.weight.values, &layer.bias})
      round_all(*values, type);
    layer.format = format_of(type);
    layer.weight_gradient_format = format_of(layout.gradient_type());
    // Rows with many ids, which take the GEMMs, are a part of their own.
    const bool is_sparse = problem.among.columns > 0 || problem.reads_only_ids;
    layer.weight_gradient_parts = layout.parts(layer.hidden.rows) + (is_sparse ? 1 : 0);
  };
  if (problem.linear) round_layer(*problem.linear, layout.type);
  if (problem.teacher_linear)
    round_layer(*problem.teacher_linear, layout.teacher_type.value_or(layout.type));
  for (auto* values :
       {&problem.row_weights, &problem.class_weights, &problem.upstream, &problem.row_temperatures,
        &problem.teacher_row_temperatures, &problem.log_probs_upstream.values}) {
    round_all(*values, Type::float32);
  }
  for (auto& values : problem.row_upstream) round_all(values, Type::float32);

  const auto round_option = [](double& value) { value = static_cast<float>(value); };
  for (double& weight : problem.weights) round_option(weight);
  for (double* option :
       {&problem.label_smoothing, &problem.beta, &problem.distillation_temperature}) {
    round_option(*option);
  }
  for (auto* transform : {&problem.transform, &problem.teacher_transform}) {
    round_option(transform->scale);
    round_option(transform->temperature);
    if (transform->softcap) round_option(*transform->softcap);
  }
  return problem;
}

void expect_close(std::string_view what, const std::vector<reference::Value>& expected,
                  const std::vector<double>& actual, Type type) {
  ASSERT_EQ(expected.size(), actual.size()) << what;
  std::ostringstream report;
  int misses = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (reference::matches(expected[i], actual[i], format_of(type)) || ++misses > 3) continue;
    report << std::setprecision(9) << "\n  [" << i << "] is " << actual[i] << ", not "
           << expected[i].exact << " within " << expected[i].tolerance;
  }
  EXPECT_EQ(misses, 0) << what << ", of " << expected.size() << ":" << report.str();
}

namespace {

/// As `expect_close`, for a gradient that the layout may have added to a buffer.
void expect_gradient(std::string_view what, std::vector<reference::Value> expected,
                     const std::vector<double>& actual, const Layout& layout, Type type) {
  if (layout.write == Write::accumulate) {
    for (std::size_t i = 0; i < expected.size(); ++i) expected[i].exact += former_gradient(i);
  }
  expect_close(what, expected, actual, type);
}

/// The buffer's former value is one more summand of the weight's gradient, and is rounded with it.
std::vector<reference::Value> with_roundings(std::vector<reference::Value> values,
                                             const Layout& layout, int parts) {
  const reference::Format format = format_of(layout.gradient_type());
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (values[i].tolerance == 0) continue;
    const double former = layout.write == Write::accumulate ? std::abs(former_gradient(i)) : 0;
    values[i].tolerance +=
        3e-5 * former + parts * reference::unit_in_last_place(format, former) / 2;
  }
  return values;
}

void expect_layer_gradients(const Problem& problem, const reference::Result& expected,
                            const Observed& observed, const Layout& layout) {
  const Type type = layout.gradient_type();
  if (layout.hidden_gradient) {
    expect_gradient("hidden gradient", expected.hidden_gradient.values, observed.hidden_gradient,
                    layout, type);
  }
  if (layout.weight_gradient) {
    expect_gradient("weight gradient",
                    with_roundings(expected.weight_gradient.values, layout,
                                   problem.linear->weight_gradient_parts),
                    observed.weight_gradient, layout, type);
  }
  if (!problem.linear->bias.empty()) {
    expect_gradient("bias gradient", expected.bias_gradient, observed.bias_gradient, layout, type);
  }
}

void expect_outputs(const Problem& problem, const reference::Result& expected,
                    const Observed& observed, const Layout& layout) {
  const bool reduces = problem.reduction != reference::Reduction::none;
  expect_close("loss", reduces ? std::vector{expected.loss} : expected.row_loss, observed.loss);
  if (!layout.all_outputs) return;
  for (int term = 0; term < reference::term_count; ++term) {
    if (!problem.has(static_cast<reference::Term>(term))) continue;
    const std::string name = "term " + std::to_string(term);
    expect_close("rows of " + name, expected.rows[term], observed.rows[term]);
    if (reduces) expect_close("reduced " + name, {expected.reduced[term]}, observed.reduced[term]);
  }
  EXPECT_EQ(observed.argmax, std::vector<double>(expected.argmax.begin(), expected.argmax.end()));
  EXPECT_EQ(observed.count, std::vector{static_cast<double>(expected.count)});
}

void expect_chosen(const Problem& problem, const reference::Result& expected,
                   const Observed& observed, const Layout& layout) {
  if (layout.all_outputs || problem.teacher_log_probs.columns == 0)
    expect_close("log-probabilities", expected.log_probs.values, observed.log_probs);
  if (layout.moments) {
    expect_close("mean logit", expected.mean_logit, observed.mean_logit);
    expect_close("log of the sum of squares", expected.log_sum_squares, observed.log_sum_squares);
  }
  if (!finds_top_k(problem, layout)) return;
  const std::vector<std::int64_t>& ids = expected.top_ids.values;
  EXPECT_EQ(observed.top_ids, std::vector<double>(ids.begin(), ids.end()));
  expect_close("top log-probabilities", expected.top_log_probs.values, observed.top_log_probs);
}

}  // namespace

void expect_results(const Problem& problem, const reference::Result& expected,
                    const Observed& observed, const Layout& layout) {
  expect_outputs(problem, expected, observed, layout);
  expect_chosen(problem, expected, observed, layout);
  if (layout.path == Path::forward_only) return;
  if (problem.linear) return expect_layer_gradients(problem, expected, observed, layout);
  expect_gradient("gradient", expected.gradient.values, observed.gradient, layout, layout.type);
}

Observed run(const Place& place, const Problem& problem, const Layout& layout,
             ContextOptions options) {
  const StoredProblem stored(place.memory, problem, layout);
  if (layout.budget) options.workspace_budget = budget_for(*layout.budget, place, stored, options);
  Context context = make_context(place, options);
  stored.call(context);
  context.check();
  return stored.observe();
}

void expect_matches_reference(const Problem& problem, const std::vector<Layout>& layouts,
                              const std::vector<Place>& where) {
  Problem stored;
  reference::Result expected;
  for (const Layout& layout : layouts) {
    // A layer's tolerances depend on the layout.
    if (problem.linear || &layout == layouts.data()) {
      stored = rounded(problem, layout);
      expected = reference::evaluate(stored);
    }
    for (const Place& place : where) {
      SCOPED_TRACE(testing::Message() << place.name << "; " << rows_of(problem) << " x "
                                      << width_of(problem) << "; " << layout);
      expect_results(stored, expected, run(place, stored, layout), layout);
    }
  }
}

std::vector<Layout> main_layouts(Type type) {
  const Placement odd{.offset = 3, .gap = 2, .guard_end = false};
  return {{.type = type, .write = Write::in_place, .all_outputs = false},
          {.type = type, .logits = odd, .teacher = odd, .gradient = odd},
          {.type = type, .path = Path::forward_then_backward, .all_outputs = false, .logits = odd}};
}

}  // namespace kloss::test
