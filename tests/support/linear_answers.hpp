// Known answers for linear sources.
#pragma once

#include "support/compare.hpp"
#include "support/known_answers.hpp"

namespace kloss::test {

struct LinearAnswer {
  std::string name;
  Problem problem;
  double loss;  ///< summed, if the problem has no reduction
  std::vector<double> hidden_gradient{};
  std::vector<double> weight_gradient{};
  std::vector<double> bias_gradient{};
  Type type = Type::float32;
};

inline std::vector<LinearAnswer> linear_answers() {
  using Labels = std::vector<std::int64_t>;
  using reference::Divergence;
  using reference::Linear;
  using reference::Reduction;
  const double ln2 = std::log(2.0);
  const double ln3 = std::log(3.0);
  return {
      {.name = "BiasAlone",
       .problem = {.labels = Labels{0}, .linear = Linear{Matrix(1, 1024), Matrix(2, 1024), {2, 0}}},
       .loss = 0.126928,
       .bias_gradient = {-0.1192029, 0.1192029}},
      {"LowLogits", {.labels = Labels{0}, .linear = Linear{{{1}}, Matrix(3, 1, -20)}}, 1.098612},
      {.name = "UpstreamPerRow",
       .problem = {.labels = Labels{0, 1},
                   .reduction = Reduction::none,
                   .upstream = {0, 3},
                   .linear = Linear{Matrix(2, 1, 1), Matrix(2, 1)}},
       .loss = 2 * ln2,
       .weight_gradient = {1.5, -1.5}},
      {"DroppedRowOfNaN",
       {.labels = Labels{0, -100}, .linear = Linear{{{1}, {nan}}, {{2}, {1}}}},
       0.3132617,
       {-0.2689414, 0},
       {-0.2689414, 0.2689414}},
      {.name = "LongBfloat16Sum",
       .problem = {.labels = Labels(1024, 1),
                   .reduction = Reduction::sum,
                   .linear = Linear{Matrix(1024, 1, 1), Matrix(2, 1)}},
       .loss = 1024 * ln2,
       .weight_gradient = {512, -512},
       .type = Type::bfloat16},
      {.name = "LogitsStayInFloat32",
       .problem = {.teacher = {{16, 16}},
                   .divergence = Divergence::jsd,
                   .linear = Linear{{{1, 1}}, {{16, 0.0625}, {16, 0}}}},
       .loss = 1.220256e-4,
       .type = Type::bfloat16},
      {"LastRowsDropped",
       {.mask = {true, true, false, false},
        .divergence = Divergence::jsd,
        .reduction = Reduction::sum,
        .linear = Linear{Matrix(4, 1, 1), Matrix(2, 1)},
        .teacher_linear = Linear{Matrix(4, 1, 1), {{ln3}, {0}}}},
       0.06764416},
      {"OneClassEach",
       {.labels = Labels{0}, .linear = Linear{{{1}}, {{2}, {1}}}},
       0.3132617,
       {-0.2689414}},
  };
}

/// Both ways to a gradient, in one block and in the smallest, with and without the dropped rows.
inline std::vector<Layout> linear_layouts(Type type) {
  std::vector<Layout> layouts;
  for (const Path path : {Path::fused, Path::forward_then_backward}) {
    for (const double budget : {0.0, 1.0}) {
      for (const bool skip : {false, true}) {
        layouts.push_back({.type = type,
                           .path = path,
                           .all_outputs = skip,
                           .budget = budget,
                           .skip_dropped_rows = skip});
      }
    }
  }
  return layouts;
}

/// Expects `answer`, unless that is empty.
inline void expect_printed(std::string_view what, const std::vector<double>& answer,
                           const std::vector<double>& actual) {
  std::vector<reference::Value> expected(answer.size());
  std::transform(answer.begin(), answer.end(), expected.begin(), printed);
  if (!answer.empty()) expect_close(what, expected, actual);
}

}  // namespace kloss::test
