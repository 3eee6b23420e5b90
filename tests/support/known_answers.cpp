#include "support/known_answers.hpp"

namespace kloss::test {
namespace {

using Labels = std::vector<std::int64_t>;
using reference::Divergence;
using reference::Reduction;

std::vector<KnownAnswer> extreme_logits() {
  Matrix lonely(1, 70001, -inf);
  lonely(0, 40000) = 3;
  return {
      {"OneFiniteColumn", {lonely, Labels{40000}}, 0, std::vector<double>(70001)},
      {"HugeOffset", {{{3e7, 3e7, 3e7}}, Labels{2}}, 1.098612, {1 / 3.0, 1 / 3.0, -2 / 3.0}},
      {"LargestFloats", {{{3e38, 3e38, -3e38}}, Labels{0}}, 0.6931472, {-0.5, 0.5, 0}},
      {"LowEntropy", {.logits = {{-300, -300, -300}}, .weights = {0, 0, 0, 0, 1}}, 1.098612},
      {"LowLogSumExp", {.logits = {{-300, -300, -300}}, .weights = {0, 0, 1}}, -298.9014},
      {"UnlikelyLabel", {{{0, -200}}, Labels{1}}, 200, {1, -1}},
      {"ConfidentBfloat16", {{{7, 0}}, Labels{0}}, 9.114665e-4, {-9.117126e-4}, Type::bfloat16},
  };
}

std::vector<KnownAnswer> options() {
  const Matrix ramp{{0, 1, 2, 3}};
  return {
      {"Scale",
       {.logits = {{1, 0}}, .labels = Labels{0}, .transform = {.scale = 2}},
       0.126928,
       {-0.2384058, 0.2384058}},
      {"CapSparesUnusedLanes",
       {.logits = {{-10, -10, -10}}, .labels = Labels{0}, .transform = {.softcap = 1}},
       1.098612},
      {"Smoothing",
       {.logits = ramp, .labels = Labels{3}, .label_smoothing = 0.1},
       0.5901897,
       {0.0070586, 0.0621443, 0.2118828, -0.2810857}},
      {"ZLoss",
       {.logits = ramp, .labels = Labels{3}, .weights = {1, 0.01}},
       0.5585387,
       {0.0342644, 0.0931402, 0.2531812, -0.311782}},
      {"ClassWeightOfIgnoredLabel",
       {.logits = Matrix(2, 2),
        .labels = Labels{1, -100},
        .class_weights = {2, 3},
        .reduction = Reduction::sum},
       2.079442},
      {"SmoothingSparesPadding",
       {.logits = {{0, 1, 50}}, .labels = Labels{1}, .label_smoothing = 0.2, .vocab_size = 2},
       0.4132617,
       {0.1689414, -0.1689414, 0}},
  };
}

std::vector<KnownAnswer> batches() {
  return {
      {"DroppedRowOfNaN", {{{0, 0}, {nan, -inf}}, Labels{0, -100}}, 0.6931472, {-0.5, 0.5, 0, 0}},
      {"NoRowKept", {Matrix(2, 2), Labels{-100, -100}}, 0, {0, 0, 0, 0}},
      {"NoRows", {Matrix(0, 2), Labels{}}, 0},
      {"UpstreamPerRow",
       {.logits = Matrix(2, 2),
        .labels = Labels{0, 0},
        .reduction = Reduction::none,
        .upstream = {0, 3}},
       2 * 0.6931472,
       {0, 0, -1.5, 1.5}},
      {"MeanOfHugeLosses", {{{0, -3e38}, {0, -3e38}}, Labels{1, 1}}, 3e38},
  };
}

Problem distil(const Matrix& student, const Matrix& teacher, Divergence kind, double beta = 0.5) {
  return {.logits = student, .teacher = teacher, .divergence = kind, .beta = beta};
}

Problem from_certainty(const Matrix& student, Divergence kind) {
  return {
      .logits = student, .teacher = {{1, 0}}, .teacher_is_probabilities = true, .divergence = kind};
}

std::vector<KnownAnswer> teachers() {
  const double ln3 = std::log(3.0);
  const Matrix even{{0, 0}};
  const Matrix ninefold{{2 * ln3, 0}};
  const Matrix ramp{{0, 1, 2, 3}};
  const std::vector<double> jsd_gradient{-0.0638532, 0.0638532, 0};
  Problem padded = distil(even, {{0, 0, 5}}, Divergence::forward_kl);
  padded.vocab_size = 2;
  return {
      {"JsdUnderflow", distil({{0, 0, -200}}, {{ln3, 0, -200}}, Divergence::jsd), 0.03382208,
       jsd_gradient},
      {"JsdMinusInfinity", distil({{0, 0, -inf}}, {{ln3, 0, -inf}}, Divergence::jsd), 0.03382208,
       jsd_gradient},
      {"JsdBetaZero", distil(even, ninefold, Divergence::jsd, 0), 0.3680642},
      {"JsdBetaLow", distil(even, ninefold, Divergence::jsd, 0.1), 0.033603},
      {"JsdBetaHigh", distil(even, ninefold, Divergence::jsd, 0.9), 0.04307409},
      {"JsdBetaOne", distil(even, ninefold, Divergence::jsd, 1), 0.5108256},
      {"ZeroProbability", from_certainty(even, Divergence::forward_kl), 0.6931472, {-0.5, 0.5}},
      {"ZeroInBoth", from_certainty({{0, -inf}}, Divergence::forward_kl), 0, {0, 0}},
      {"InfiniteReverseKl", from_certainty(even, Divergence::reverse_kl), inf, {nan, nan}},
      {"ReverseKl",
       distil(ramp, Matrix(1, 4), Divergence::reverse_kl),
       0.4387574,
       {-0.079911, -0.1300762, -0.116701, 0.3266881}},
      {"SoftCrossEntropy",
       distil(ramp, Matrix(1, 4), Divergence::cross_entropy),
       1.94019,
       {-0.2179414, -0.1628557, -0.0131172, 0.3939143}},
      {"PaddedTeacher", padded, 0},
  };
}

}  // namespace

const std::vector<KnownAnswer>& known_answers() {
  static const std::vector<KnownAnswer> all = [] {
    std::vector<KnownAnswer> list;
    for (const auto& group : {extreme_logits(), options(), batches(), teachers()}) {
      list.insert(list.end(), group.begin(), group.end());
    }
    return list;
  }();
  return all;
}

}  // namespace kloss::test
