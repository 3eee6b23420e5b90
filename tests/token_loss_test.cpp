// token_loss against the reference, which is given the function's gradient as upstream gradients.
#include "support/budget.hpp"
#include "support/compare.hpp"
#include "support/random_problem.hpp"
#include "support/refusals.hpp"

namespace kloss::test {
namespace {

using Labels = std::vector<std::int64_t>;

Input part_of(Input vector, const RowRange& rows) {
  if (!vector) return vector;
  vector.data = static_cast<const float*>(vector.data) + rows.first * vector.stride[0];
  vector.extent[0] = rows.second - rows.first;
  return vector;
}

std::vector<float> downloaded(Memory memory, const Input& vector) {
  std::vector<float> values(vector.extent[0]);
  for (std::size_t i = 0; i < values.size(); ++i) {
    download(memory, reinterpret_cast<char*>(&values[i]),
             static_cast<const char*>(vector.data) + i * vector.stride[0] * sizeof(float),
             sizeof(float));
  }
  return values;
}

/// The result of a function that returns `losses`, with `problem.row_upstream` as their gradient.
reference::Result expected_of(Problem problem, const std::vector<double>& losses, double upstream) {
  problem.weights = {};
  problem.upstream = {0};
  const reference::Result plain = reference::evaluate(problem);
  const bool mean = problem.reduction == reference::Reduction::mean;
  const double divisor = problem.divisor.value_or(mean ? static_cast<double>(plain.count) : 1);
  std::vector<double> factors(losses.size());
  for (std::size_t row = 0; row < losses.size(); ++row) {
    if (plain.argmax[row] >= 0 && divisor != 0)
      factors[row] = (problem.row_weights.empty() ? 1 : problem.row_weights[row]) / divisor;
    for (std::vector<double>& gradient : problem.row_upstream) {
      if (!gradient.empty()) gradient[row] *= factors[row] * upstream;
    }
  }
  reference::Result result = reference::evaluate(problem);
  result.loss = {};
  for (std::size_t row = 0; row < losses.size(); ++row) {
    const double loss = losses[row] * factors[row];
    result.row_loss[row] = {loss, 1e-6 * std::abs(loss)};
    result.loss = {result.loss.exact + loss, result.loss.tolerance + 1e-6 * std::abs(loss)};
  }
  return result;
}

/// Returns the number of blocks.
int expect_case(const Place& place, const Problem& problem, const Layout& layout,
                const std::vector<double>& losses) {
  StoredProblem stored(place.memory, problem, layout);
  const GuardedArray own(place.memory, Type::float32, {losses.size()}, losses);
  Objective& objective = stored.objective;
  objective.z_weight = objective.log_sum_exp_weight = 0;
  objective.log_prob_weight = objective.entropy_weight = 0;
  objective.label_weight = objective.divergence_weight = 1;
  int blocks = 0;
  std::vector<float> seen;
  const auto function = [&](const RowRange& rows) {
    ++blocks;
    EXPECT_EQ(rows.first, std::ssize(seen));
    for (const float value :
         downloaded(place.memory, part_of(stored.outputs.rows.log_sum_exp, rows)))
      seen.push_back(value);
    const auto& [a, b, c, d, e, f] = stored.upstream.rows;
    return TokenLosses{part_of(own.array(), rows),
                       {part_of(a, rows), part_of(b, rows), part_of(c, rows), part_of(d, rows),
                        part_of(e, rows), part_of(f, rows)}};
  };
  const struct {
    std::function<void(Context&)> call;
  } calls{[&](Context& context) {
    token_loss(context, stored.logits, stored.targets, objective, stored.outputs, stored.gradient,
               function, 2.0);
  }};
  ContextOptions options;
  if (layout.budget) options.workspace_budget = budget_for(*layout.budget, place, calls);
  Context context = make_context(place, options);
  calls.call(context);
  context.check();
  const Observed observed = stored.observe();
  expect_results(problem, expected_of(problem, losses, 2), observed, layout);
  EXPECT_EQ(std::vector<double>(seen.begin(), seen.end()), observed.rows[reference::log_sum_exp]);
  return blocks;
}

TEST(TokenLoss, MatchesTheReferenceWithAnyOptions) {
  int most_blocks = 0;
  for (int seed = 0; seed < 150 && !HasFailure(); ++seed) {
    Random random(seed);
    const std::size_t rows = random.below(60);
    const std::size_t width = 1 + random.below(seed % 10 == 0 ? 10000 : 400);
    const bool produced = seed % 3 == 1;
    auto [problem, layout] =
        seed % 3 == 0 ? std::pair{random.problem(rows, width, seed % 2 == 0), random.layout()}
                      : random.linear_case(produced, rows, width, {0.3, 0.6, 1.0});
    layout.path = Path::fused;
    layout.all_outputs = true;
    for (int term = 0; term < reference::term_count; ++term) {
      const bool trained = problem.has(static_cast<reference::Term>(term)) && random.chance(0.5);
      problem.row_upstream[term] = trained ? random.vector(rows, -1, 1) : std::vector<double>{};
    }
    problem = rounded(problem, layout);
    std::vector<double> losses(rows);
    for (double& loss : losses) loss = random.below(64) / 8.0 - 4;
    for (const Place& place : produced ? producer_places() : places()) {
      SCOPED_TRACE(testing::Message() << "seed " << seed << "; " << place.name << "; " << layout);
      most_blocks = std::max(most_blocks, expect_case(place, problem, layout, losses));
    }
  }
  EXPECT_GT(most_blocks, 2);
}

TEST(TokenLoss, RefusesMistakesByName) {
  for (const Place& place : places()) {
    Context context = make_context(place);
    StoredProblem stored(place.memory, {Matrix(3, 4), Labels{0, 1, 2}});
    const Input values = stored.outputs.rows.log_prob;
    const auto expect_refused = [&](const char* text, const TokenFunction& function) {
      expect_refusal(text, [&] {
        token_loss(context, stored.logits, stored.targets, stored.objective, stored.outputs,
                   stored.gradient, function);
      });
    };
    const auto valid = [&](const RowRange& /*rows*/) { return TokenLosses{values}; };
    expect_refused("function is empty", {});
    expect_refused("loss has 2 elements; it must have 3", [&](const RowRange& /*rows*/) {
      return TokenLosses{part_of(values, {0, 2})};
    });
    expect_refused("cannot use the same context", [&](const RowRange& rows) {
      stored.call(context);
      return valid(rows);
    });
    expect_refused("cannot use the same context", [&](const RowRange& rows) {
      context.use_workspace(nullptr, 0);
      return valid(rows);
    });
    stored.outputs.rows.entropy = {};
    expect_refused("gradient.entropy needs that term in outputs.rows",
                   [&](const RowRange& /*rows*/) {
                     return TokenLosses{{}, {.entropy = values}};
                   });
    stored.objective.z_weight = 1;
    expect_refused("objective.z_weight needs a verb other than token_loss", valid);
    stored.targets.ids = GuardedArray(place.memory, Type::int32, {3, 1}).array();
    expect_refused("targets.ids needs a verb other than token_loss", valid);
  }
}

}  // namespace
}  // namespace kloss::test
