#include "support/compare.hpp"

#include <iomanip>
#include <sstream>

namespace kloss::test {

Problem rounded(Problem problem, const Layout& layout) {
  const auto round_all = [](std::vector<double>& values, Type type) {
    for (double& value : values) value = reference::round_to(format_of(type), value);
  };
  round_all(problem.logits.values, layout.type);
  round_all(problem.teacher.values, layout.teacher_type.value_or(layout.type));
  for (auto* values : {&problem.row_weights, &problem.class_weights, &problem.upstream}) {
    round_all(*values, Type::float32);
  }
  for (auto& values : problem.row_upstream) round_all(values, Type::float32);

  const auto round_option = [](double& value) { value = static_cast<float>(value); };
  for (double& weight : problem.weights) round_option(weight);
  for (double* option :
       {&problem.label_smoothing, &problem.beta, &problem.divergence_temperature}) {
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

}  // namespace

void expect_results(const Problem& problem, const reference::Result& expected,
                    const Observed& observed, const Layout& layout) {
  expect_outputs(problem, expected, observed, layout);
  if (layout.path == Path::forward_only) return;
  expect_gradient("gradient", expected.gradient.values, observed.gradient, layout, layout.type);
}

Observed run(const Place& place, const Problem& problem, const Layout& layout,
             const ContextOptions& options) {
  Context context = make_context(place, options);
  const StoredProblem stored(place.memory, problem, layout);
  stored.call(context);
  context.check();
  return stored.observe();
}

void expect_matches_reference(const Problem& problem, const std::vector<Layout>& layouts) {
  const Problem stored = rounded(problem, layouts.at(0));
  const reference::Result expected = reference::evaluate(stored);
  for (const Layout& layout : layouts) {
    for (const Place& place : places()) {
      SCOPED_TRACE(testing::Message() << place.name << "; " << problem.logits.rows << " x "
                                      << problem.logits.columns << "; " << layout);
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
