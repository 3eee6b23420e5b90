#include "support/compare.hpp"
#include "support/hard_rows.hpp"

namespace kloss::test {
namespace {

using Kind = reference::Divergence;

class Distillation : public testing::TestWithParam<Kind> {};

TEST_P(Distillation, EndsWithTheStudentNearTheTeacher) {
  Random random(3);
  for (const double spread : {0.05, 1.0, 4.0}) {
    Problem problem{.logits = random.matrix(2, 128256, spread),
                    .divergence = GetParam(),
                    .reduction = reference::Reduction::none};
    // Noise of variance v gives a KL of v / 2 and a JSD of v / 8.
    const double noise = std::sqrt(GetParam() == Kind::jsd ? 8e-5 : 2e-5);
    problem.teacher = problem.logits;
    for (double& x : problem.teacher.values) x += 7 + noise * random.normal();
    if (GetParam() != Kind::cross_entropy && GetParam() != Kind::tvd) {
      EXPECT_NEAR(reference::evaluate(problem).loss.exact / 2, 1e-5, 7e-6);
    }
    expect_matches_reference(problem, main_layouts());
  }
}

TEST_P(Distillation, OfAModelIntoItselfIsNeverNegative) {
  Random random(4);
  Problem problem{.logits = random.matrix(64, 5000, 3),
                  .divergence = GetParam(),
                  .reduction = reference::Reduction::none};
  problem.teacher = problem.logits;
  expect_matches_reference(problem, main_layouts(Type::bfloat16));
  for (const Place& place : places()) {
    for (const double loss : run(place, problem).loss) EXPECT_GE(loss, 0) << place.name;
  }
}

/// Masks half or all but one of the columns, in the student, the teacher or both.
Problem masked_rows(std::size_t width, double masked) {
  Random random(width);
  Problem problem{.logits = random.matrix(6, width),
                  .teacher = random.matrix(6, width),
                  .reduction = reference::Reduction::none};
  for (std::size_t row = 0; row < 6; ++row) {
    for (std::size_t j = 0; j < (row < 3 ? width / 2 : width - 1); ++j) {
      if (row % 3 != 0) problem.logits(row, j) = masked;
      if (row % 3 != 1) problem.teacher(row, j) = masked;
    }
  }
  return problem;
}

TEST_P(Distillation, TakesMaskedColumnsInEitherModel) {
  int turn = 0;
  for (const std::size_t width : boundary_widths()) {
    Problem problem = masked_rows(width, ++turn % 4 == 0 ? -1e30 : -inf);
    problem.divergence = GetParam();
    problem.beta = std::array{0.5, 0.05, 0.95}[turn % 3];
    if (turn % 5 == 0) {
      problem.teacher_is_probabilities = true;
      for (double& value : problem.teacher.values) value = std::exp(value - 8);
    }
    expect_matches_reference(problem, main_layouts(logit_types[turn % 7 % 3]));
    if (HasFailure()) return;
  }
}

TEST_P(Distillation, TakesHardRowsInEitherModel) {
  for (const std::size_t width : {2, 65, 1025, 16385}) {
    Problem problem = hard_rows(width);
    problem.divergence = GetParam();
    problem.teacher = Random(width).matrix(problem.logits.rows, width);
    problem.transform.scale = problem.teacher_transform.scale = 0.25;
    expect_matches_reference(problem, main_layouts());
    std::swap(problem.logits, problem.teacher);
    expect_matches_reference(problem, main_layouts());
  }
}

TEST_P(Distillation, StaysInfiniteWhereAProbabilityOnlyUnderflows) {
  const Problem problem{.logits = {{0, -inf}, {0, -200}},
                        .teacher = {{0, -200}, {0, -inf}},
                        .divergence = GetParam(),
                        .reduction = reference::Reduction::none};
  const std::size_t row = GetParam() == Kind::reverse_kl ? 1 : 0;
  EXPECT_EQ(reference::evaluate(problem).row_loss[row].exact == inf,
            GetParam() != Kind::jsd && GetParam() != Kind::tvd);
  expect_matches_reference(problem, main_layouts());
}

TEST_P(Distillation, RefusesToMakeSenseOfBadProbabilities) {
  const Problem problem{
      .logits = Matrix(5, 3),
      .teacher = {{0, 0, 0}, {1, -1, 1}, {1, nan, 0}, {inf, 1, 1}, {1e-40, 3e-40, 0}},
      .teacher_is_probabilities = true,
      .divergence = GetParam(),
      .reduction = reference::Reduction::none};
  const reference::Result expected = reference::evaluate(problem);
  for (std::size_t row = 0; row < 5; ++row) {
    EXPECT_EQ(std::isnan(expected.row_loss[row].exact), row > 0 && row < 4);
  }
  // A row of zeros is padding.
  EXPECT_EQ(expected.row_loss[0].exact, 0);
  expect_matches_reference(problem, main_layouts());
}

TEST_P(Distillation, MixesHardLabelsWithASoftenedTeacherInOneCall) {
  Random random(5);
  const Problem hard{random.matrix(4, 20001), random.labels(4, 20001)};
  Problem soft{.logits = hard.logits,
               .teacher = random.matrix(4, 20001),
               .divergence = GetParam(),
               .transform = {.temperature = 2},
               .teacher_transform = {.temperature = 2}};
  Problem mixed = soft;
  mixed.labels = hard.labels;
  mixed.transform = mixed.teacher_transform = {};
  mixed.distillation_temperature = 2;
  mixed.weights[reference::cross_entropy] = 0.5;
  mixed.weights[reference::divergence] = 4;

  const Layout layout;
  const reference::Result first = reference::evaluate(rounded(hard, layout));
  const reference::Result second = reference::evaluate(rounded(soft, layout));
  std::vector<reference::Value> gradient;
  for (std::size_t i = 0; i < hard.logits.values.size(); ++i) {
    gradient.push_back(0.5 * first.gradient.values[i] += 4 * second.gradient.values[i]);
  }
  for (const Place& place : places()) {
    SCOPED_TRACE(place.name);
    const Observed observed = run(place, mixed, layout);
    expect_close("labels", {first.loss}, observed.reduced[reference::cross_entropy]);
    expect_close("teacher", {second.loss}, observed.reduced[reference::divergence]);
    expect_close("loss", {0.5 * first.loss += 4 * second.loss}, observed.loss);
    expect_close("gradient", gradient, observed.gradient);
  }
}

TEST(TotalVariation, HasAKnownAnswer) {
  // q = (1/4, 1/4, 1/2) and p = (1/4, 1/2, 1/4), so the signs are 0, -1 and 1, with a mean of 1/4.
  const Problem problem{.logits = {{0, 0, std::log(2)}},
                        .teacher = {{1, 2, 1}},
                        .teacher_is_probabilities = true,
                        .divergence = Kind::tvd};
  const std::vector<reference::Value> gradient{
      {-1.0 / 32, 1e-7}, {-5.0 / 32, 1e-7}, {3.0 / 16, 1e-7}};
  const reference::Result result = reference::evaluate(problem);
  EXPECT_NEAR(result.loss.exact, 0.25, 1e-15);
  for (int j = 0; j < 3; ++j) EXPECT_NEAR(result.gradient(0, j).exact, gradient[j].exact, 1e-15);
  for (const Place& place : places()) {
    const Observed observed = run(place, problem);
    expect_close("loss", {{0.25, 1e-7}}, observed.loss);
    expect_close("gradient", gradient, observed.gradient);
  }
}

TEST(TotalVariation, OfEqualDistributionsHasNoGradient) {
  Random random(1);
  Problem problem = rounded({.logits = random.matrix(4, 40000, 3), .divergence = Kind::tvd},
                            {.type = Type::bfloat16});
  problem.teacher = problem.logits;
  for (double& x : problem.teacher.values) x *= 3;
  problem.teacher_transform.temperature = 3;
  for (const Place& place : places()) {
    const Observed observed =
        run(place, problem, {.type = Type::bfloat16, .teacher_type = Type::float32});
    EXPECT_NEAR(observed.loss.at(0), 0, 1e-6) << place.name;
    EXPECT_EQ(std::count(observed.gradient.begin(), observed.gradient.end(), 0.0), 160000)
        << place.name;
  }
}

std::string name_of(const testing::TestParamInfo<Kind>& each) {
  return std::array{"CrossEntropy", "ForwardKl", "ReverseKl", "Jsd", "Tvd"}.at(each.index);
}

INSTANTIATE_TEST_SUITE_P(All, Distillation, testing::ValuesIn(divergences), name_of);

}  // namespace
}  // namespace kloss::test
