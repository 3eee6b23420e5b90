#include "support/known_answers.hpp"

#include <numeric>

#include "support/compare.hpp"

namespace kloss::test {

void PrintTo(const KnownAnswer& answer, std::ostream* stream) { *stream << answer.name; }

namespace {

void expect_answer(const KnownAnswer& answer, double loss, std::vector<double> gradient) {
  expect_close("loss", {printed(answer.loss)}, {loss});
  std::vector<reference::Value> expected;
  for (const double value : answer.gradient) expected.push_back(printed(value));
  gradient.resize(expected.size());
  expect_close("gradient", expected, gradient, answer.type);
}

class KnownAnswers : public testing::TestWithParam<KnownAnswer> {};

TEST_P(KnownAnswers, ComeFromTheReference) {
  const reference::Result result = reference::evaluate(GetParam().problem);
  std::vector<double> gradient;
  for (const auto& value : result.gradient.values) gradient.push_back(value.exact);
  expect_answer(GetParam(), result.loss.exact, gradient);
}

TEST_P(KnownAnswers, ComeFromEveryBackEnd) {
  const KnownAnswer& answer = GetParam();
  for (const Layout& layout : main_layouts(answer.type)) {
    for (const Place& place : places()) {
      SCOPED_TRACE(testing::Message() << place.name << "; " << layout);
      const Observed observed = run(place, answer.problem, layout);
      expect_answer(answer, std::reduce(observed.loss.begin(), observed.loss.end()),
                    observed.gradient);
    }
  }
  expect_matches_reference(answer.problem, main_layouts(answer.type));
}

INSTANTIATE_TEST_SUITE_P(All, KnownAnswers, testing::ValuesIn(known_answers()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace kloss::test
