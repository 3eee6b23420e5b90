// Every member of the C structs reaches the library, and every failure comes back as a status.
#include <gtest/gtest.h>
#include <kloss/kloss.h>

#include <functional>
#include <kloss/reference.hpp>
#include <thread>
#include <utility>

namespace {

namespace reference = kloss::reference;
using Floats = std::vector<float>;

kloss_input in(const Floats& values, int64_t stride = 0) {
  return {values.data(), KLOSS_FLOAT32, stride};
}
kloss_output out(Floats& values, int64_t stride = 0) {
  return {values.data(), KLOSS_FLOAT32, stride};
}

void expect_close(const std::vector<reference::Value>& expected, const Floats& actual) {
  ASSERT_EQ(expected.size(), actual.size());
  for (std::size_t i = 0; i < actual.size(); ++i) {
    EXPECT_TRUE(reference::matches(expected[i], actual[i]))
        << i << ": " << actual[i] << ", not " << expected[i].exact;
  }
}

void expect_refused(kloss_status status, const std::string& text) {
  EXPECT_EQ(status, KLOSS_INVALID_ARGUMENT);
  EXPECT_NE(std::string(kloss_last_error()).find(text), std::string::npos) << kloss_last_error();
}

class CApi : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(kloss_context_create(nullptr, &context), KLOSS_SUCCESS) << kloss_last_error();
    logits.rows = 3;
    logits.width = 3;
    logits.values = in(values, 4);
    targets.labels = {labels, KLOSS_INT32, 2};
    outputs.loss = out(loss);
    gradient.values.array = out(result);
  }
  void TearDown() override { kloss_context_destroy(context); }

  kloss_status call() {
    return kloss_forward_backward(context, &logits, &targets, &objective, &outputs, &gradient,
                                  &upstream);
  }

  Floats values{1, 2, 0.5, 99, -1, 0, 3, 99, 0, 0.25, 1, 99};
  int32_t labels[6] = {1, 99, 0, 99, 1, 99};
  reference::Problem problem{{{1, 2, 0.5}, {-1, 0, 3}, {0, 0.25, 1}}, {{1, 0, 1}}};
  Floats loss = Floats(1);
  Floats result = Floats(9);
  kloss_context* context = nullptr;
  kloss_source logits = KLOSS_SOURCE_INIT;
  kloss_source teacher = KLOSS_SOURCE_INIT;
  kloss_targets targets = KLOSS_TARGETS_INIT;
  kloss_objective objective = KLOSS_OBJECTIVE_INIT;
  kloss_outputs outputs = KLOSS_OUTPUTS_INIT;
  kloss_gradient gradient = KLOSS_GRADIENT_INIT;
  kloss_upstream upstream = KLOSS_UPSTREAM_INIT;
};

TEST_F(CApi, RestrictsTheSoftmaxAmongCandidates) {
  const int64_t among[3] = {0, -1, 2};
  targets.among_count = 1;
  targets.among = {among, KLOSS_INT64};
  problem.among = {{0}, {-1}, {2}};
  Floats saved(3 * (KLOSS_SAVED_WIDTH + 2));
  ASSERT_EQ(kloss_forward(context, &logits, &targets, nullptr, &outputs, saved.data()),
            KLOSS_SUCCESS);
  ASSERT_EQ(kloss_backward(context, &logits, &targets, nullptr, saved.data(), nullptr, &gradient),
            KLOSS_SUCCESS);
  const reference::Result expected = reference::evaluate(problem);
  expect_close({expected.loss}, loss);
  expect_close(expected.gradient.values, result);
}

TEST_F(CApi, KeepsTheFirstRowsThatItDoesNotSkip) {
  const Floats hidden{1, 2, 3};
  const Floats weight{10, 20};
  labels[0] = -100;
  for (const auto& [skip, first_logit] : {std::pair(KLOSS_SKIP_NEVER, 10.0F),
                                          {KLOSS_SKIP_WITHOUT_WAITING, 20.0F},
                                          {KLOSS_SKIP_ALWAYS, 20.0F}}) {
    Floats kept(16, -1);
    logits = {.size = sizeof logits,
              .rows = 3,
              .width = 2,
              .features = 1,
              .hidden = in(hidden),
              .weight = in(weight),
              .kept = out(kept),
              .kept_rows = 1};
    targets.skip_dropped_rows = skip;
    ASSERT_EQ(kloss_forward(context, &logits, &targets, nullptr, &outputs, nullptr), KLOSS_SUCCESS);
    EXPECT_EQ(kept[0], first_logit);
    EXPECT_EQ(kept[8], -1);
  }
}

TEST_F(CApi, HasTheDefaultsOfTheReference) {
  ASSERT_EQ(
      kloss_forward_backward(context, &logits, &targets, nullptr, &outputs, &gradient, nullptr),
      KLOSS_SUCCESS);
  const reference::Result expected = reference::evaluate(problem);
  expect_close({expected.loss}, loss);
  expect_close(expected.gradient.values, result);
  EXPECT_EQ(kloss_context_check(context), KLOSS_SUCCESS);
}

TEST_F(CApi, PassesOnEveryTemperature) {
  const Floats teacher_values{0, 1, 2, 0, -1, 1, 3, 0, 1};
  const Floats own{0.5, 2, 3};
  const Floats teachers{4, 1, 0.25};
  teacher = {.size = sizeof teacher, .rows = 3, .width = 3, .values = in(teacher_values)};
  targets.teacher = &teacher;
  objective.divergence = KLOSS_FORWARD_KL;
  objective.distillation_temperature = problem.distillation_temperature = 2;
  objective.transform.row_temperatures = in(own);
  objective.teacher_transform.row_temperatures = in(teachers);
  problem.teacher = {{0, 1, 2}, {0, -1, 1}, {3, 0, 1}};
  problem.divergence = reference::Divergence::forward_kl;
  problem.row_temperatures = {0.5, 2, 3};
  problem.teacher_row_temperatures = {4, 1, 0.25};
  ASSERT_EQ(call(), KLOSS_SUCCESS) << kloss_last_error();
  const reference::Result expected = reference::evaluate(problem);
  expect_close({expected.loss}, loss);
  expect_close(expected.gradient.values, result);
}

TEST_F(CApi, PassesOnChosenColumns) {
  const int64_t ids[] = {2, 0, 1, -1, 0, 1};
  const Floats listed{-1, -2, -0.125, 0, -0.5, -1};
  const Floats factors{1, -2, 0.5, 7, 0, 3};
  const double floor = 0.25;
  const double one = 1;
  Floats log_probs(6), mean(3), squares(3), top(6), saved(3 * std::size_t{KLOSS_SAVED_WIDTH + 2});
  std::vector<int64_t> top_ids(6);
  targets.id_count = outputs.top_count = 2;
  targets.ids = {ids, KLOSS_INT64};
  targets.teacher_log_probs = in(listed);
  objective.divergence = KLOSS_FORWARD_KL;
  outputs.log_probs = out(log_probs);
  outputs.mean_logit = out(mean);
  outputs.log_sum_squares = out(squares);
  outputs.top_ids = {top_ids.data(), KLOSS_INT64};
  outputs.top_log_probs = out(top);
  upstream.loss.number = &one;
  upstream.log_probs = in(factors);
  problem.divergence = reference::Divergence::forward_kl;
  problem.ids = {{2, 0}, {1, -1}, {0, 1}};
  problem.teacher_log_probs = {{-1, -2}, {-0.125, 0}, {-0.5, -1}};
  problem.log_probs_upstream = {{1, -2}, {0.5, 7}, {0, 3}};
  problem.upstream = {1};
  problem.top_count = 2;
  const auto expect_same = [&] {
    ASSERT_EQ(kloss_forward(context, &logits, &targets, &objective, &outputs, saved.data()),
              KLOSS_SUCCESS)
        << kloss_last_error();
    ASSERT_EQ(
        kloss_backward(context, &logits, &targets, &objective, saved.data(), &upstream, &gradient),
        KLOSS_SUCCESS);
    const reference::Result expected = reference::evaluate(problem);
    expect_close({expected.loss}, loss);
    expect_close(expected.gradient.values, result);
    expect_close(expected.log_probs.values, log_probs);
    expect_close(expected.mean_logit, mean);
    expect_close(expected.log_sum_squares, squares);
    expect_close(expected.top_log_probs.values, top);
    EXPECT_EQ(top_ids, expected.top_ids.values);
  };
  expect_same();
  objective.tail_floor = floor;
  problem.tail_floor = floor;
  expect_same();
  objective.tail = KLOSS_TAIL_RENORMALIZE;
  problem.tail = reference::Tail::renormalize;
  expect_same();
}

TEST_F(CApi, PassesOnEveryOptionAndOutput) {
  const Floats teacher_values{0, 1, 2, 0, -1, 1};
  const Floats weights{0.5, 2, 3};
  const bool mask[] = {true, true, false};
  const double divisor = 7;
  const double scale = 3;
  teacher = {.size = sizeof teacher, .rows = 3, .width = 2, .values = in(teacher_values)};
  targets.teacher = &teacher;
  targets.mask = {mask, KLOSS_BOOL};
  targets.row_weights = targets.class_weights = upstream.rows[KLOSS_ENTROPY] = in(weights);
  targets.class_count = 2;
  objective = {sizeof objective,
               0.5,
               1.5,
               0.25,
               {1.25, 0.75, 4},
               {0.5, 3, 0},
               KLOSS_SUM,
               KLOSS_JSD,
               0.125,
               0.0625,
               0.375,
               -0.25,
               0.875,
               2,
               {&divisor},
               2,
               KLOSS_TAIL_BUCKET,
               1e-8};
  upstream.loss.number = &scale;
  problem = {problem.logits,
             problem.labels,
             {{0, 1}, {2, 0}, {-1, 1}},
             false,
             {true, true, false},
             {0.5, 2, 3},
             {0.5, 2},
             -100,
             {0.5, 0.0625, 0.375, -0.25, 0.875, 1.5},
             0.125,
             reference::Divergence::jsd,
             0.25,
             {1.25, 4, 0.75},
             {0.5, {}, 3},
             2,
             reference::Reduction::sum,
             7,
             {3}};
  problem.distillation_temperature = 2;
  problem.row_upstream[reference::entropy] = {0.5, 2, 3};
  reference::Terms<Floats> rows;
  reference::Terms<Floats> reduced;
  for (int term = 0; term < reference::term_count; ++term) {
    outputs.rows[term] = out(rows[term] = Floats(3));
    outputs.reduced[term] = out(reduced[term] = Floats(1));
  }
  std::vector<int64_t> argmax(3);
  int32_t count = 0;
  outputs.argmax = {argmax.data(), KLOSS_INT64};
  outputs.count = {&count, KLOSS_INT32};

  ASSERT_EQ(call(), KLOSS_SUCCESS) << kloss_last_error();
  const reference::Result expected = reference::evaluate(problem);
  expect_close({expected.loss}, loss);
  expect_close(expected.gradient.values, result);
  for (int term = 0; term < reference::term_count; ++term) {
    expect_close(expected.rows[term], rows[term]);
    expect_close({expected.reduced[term]}, reduced[term]);
  }
  EXPECT_EQ(argmax, expected.argmax);
  EXPECT_EQ(count, 2);
}

TEST_F(CApi, RunsALinearSourceForwardThenBackwardInTheCallersMemory) {
  const Floats hidden{1, -2, 0.5};
  const Floats weight{2, 1};
  const Floats probabilities{1, 3, 2, 2, 1, 0};
  logits = {.size = sizeof logits,
            .rows = 3,
            .width = 2,
            .features = 1,
            .hidden = in(hidden),
            .weight = in(weight),
            .bias = in(weight)};
  teacher = {.size = sizeof teacher,
             .rows = 3,
             .width = 2,
             .values = in(probabilities),
             .probabilities = 1};
  targets.teacher = &teacher;
  targets.ignore_index = 0;
  targets.skip_dropped_rows = 1;
  objective.divergence = KLOSS_FORWARD_KL;
  objective.reduction = KLOSS_NO_REDUCTION;
  outputs.loss = out(loss = Floats(3));
  upstream.loss.array = in(hidden);
  Floats d_hidden(3);
  Floats d_weight(2);
  Floats d_bias{1, 1};
  gradient = {.size = sizeof gradient,
              .hidden = {out(d_hidden)},
              .weight = {out(d_weight)},
              .bias = {out(d_bias), 1}};

  size_t bytes = 0;
  std::function<kloss_status()> calls = [&] {
    Floats saved(3 * KLOSS_SAVED_WIDTH);
    const kloss_status status =
        kloss_forward(context, &logits, &targets, &objective, &outputs, saved.data());
    if (status != KLOSS_SUCCESS) return status;
    return kloss_backward(context, &logits, &targets, &objective, saved.data(), &upstream,
                          &gradient);
  };
  const auto invoke = [](void* data) { return (*static_cast<decltype(calls)*>(data))(); };
  ASSERT_EQ(kloss_workspace_bytes(context, invoke, &calls, &bytes), KLOSS_SUCCESS)
      << kloss_last_error();
  std::vector<char> workspace(bytes);
  ASSERT_EQ(kloss_use_workspace(context, workspace.data(), 1), KLOSS_SUCCESS);
  expect_refused(calls(), "use_workspace gave 1");
  ASSERT_EQ(kloss_use_workspace(context, workspace.data(), bytes), KLOSS_SUCCESS);
  ASSERT_EQ(calls(), KLOSS_SUCCESS) << kloss_last_error();

  reference::Result expected =
      reference::evaluate({.labels = problem.labels,
                           .teacher = {{1, 3}, {2, 2}, {1, 0}},
                           .teacher_is_probabilities = true,
                           .ignore_index = 0,
                           .divergence = reference::Divergence::forward_kl,
                           .reduction = reference::Reduction::none,
                           .upstream = {1, -2, 0.5},
                           .linear = reference::Linear{{{1}, {-2}, {0.5}}, {{2}, {1}}, {2, 1}}});
  for (reference::Value& value : expected.bias_gradient) value.exact += 1;
  expect_close(expected.row_loss, loss);
  expect_close(expected.hidden_gradient.values, d_hidden);
  expect_close(expected.weight_gradient.values, d_weight);
  expect_close(expected.bias_gradient, d_bias);
}

TEST_F(CApi, NumbersEachDivergenceAsTheReferenceDoes) {
  teacher = logits;
  teacher.values.data = values.data() + 1;
  problem.teacher = {{2, 0.5, 99}, {0, 3, 99}, {0.25, 1, 99}};
  targets.teacher = &teacher;
  using Kind = reference::Divergence;
  for (const auto& [number, kind] : {std::pair{KLOSS_SOFT_CROSS_ENTROPY, Kind::cross_entropy},
                                     {KLOSS_FORWARD_KL, Kind::forward_kl},
                                     {KLOSS_REVERSE_KL, Kind::reverse_kl},
                                     {KLOSS_JSD, Kind::jsd},
                                     {KLOSS_TVD, Kind::tvd}}) {
    objective.divergence = number;
    problem.divergence = kind;
    ASSERT_EQ(call(), KLOSS_SUCCESS) << kloss_last_error();
    expect_close({reference::evaluate(problem).loss}, loss);
  }
}

TEST_F(CApi, Rescales) {
  const double factor = 2;
  ASSERT_EQ(kloss_rescale(context, out(values, 4), 2, 1, {&factor}), KLOSS_SUCCESS);
  EXPECT_EQ(values, (Floats{2, 2, 0.5, 99, -2, 0, 3, 99, 0, 0.25, 1, 99}));
}

TEST_F(CApi, ReportsMistakesByStatusAndMessage) {
  const auto refused = [&](const std::string& text, auto& member, auto value) {
    const auto former = std::exchange(member, value);
    expect_refused(call(), text);
    member = former;
  };
  refused("the context is null", context, nullptr);
  refused("objective.size is 0", objective.size, 0);
  refused("targets.size is 12", targets.size, 12);
  refused("outputs.size is 1000000", outputs.size, 1000000);
  refused("logits is type number 98", logits.values.type, 99);
  refused("its type is KLOSS_ABSENT", logits.values.type, KLOSS_ABSENT);
  refused("logits needs to be either stored or a linear layer", logits.weight, in(values));
  refused("logits.probabilities needs to be of a teacher's", logits.probabilities, 1);
  refused("gradient.weight needs a linear layer", gradient.weight.array, out(loss));
  refused("targets.labels holds 3 in row 1", labels[2], 3);
  expect_refused(kloss_forward(context, nullptr, nullptr, nullptr, nullptr, nullptr),
                 "logits is missing");
  expect_refused(kloss_backward(context, &logits, &targets, nullptr, nullptr, nullptr, &gradient),
                 "saved is missing");
  EXPECT_EQ(result, Floats(9));
  EXPECT_EQ(call(), KLOSS_SUCCESS);
}

TEST_F(CApi, RefusesAStructOfAnotherVersion) {
  for (const std::size_t size : {sizeof objective - 8, sizeof objective + 8}) {
    objective.size = size;
    expect_refused(call(), "in this version's header");
  }
}

TEST_F(CApi, NeedsTheTeachersTransformIfTheStudentHasOne) {
  teacher = logits;
  targets.teacher = &teacher;
  objective.divergence = KLOSS_FORWARD_KL;
  objective.transform.temperature = 2;
  expect_refused(call(), "objective.teacher_transform is not");
  objective.teacher_transform_stated = 1;
  EXPECT_EQ(call(), KLOSS_SUCCESS) << kloss_last_error();
  objective.teacher_transform_stated = 0;
  objective.teacher_transform.temperature = 2;
  EXPECT_EQ(call(), KLOSS_SUCCESS) << kloss_last_error();
}

TEST_F(CApi, HasTheVersionOfItsHeader) { EXPECT_EQ(kloss_version(), KLOSS_VERSION); }

TEST_F(CApi, ChecksAndHonoursTheOptionsOfAContext) {
  kloss_context* other = context;
  const auto create = [&](kloss_context_options options) {
    options.size = sizeof options;
    return kloss_context_create(&options, &other);
  };
  expect_refused(create({.memory = 5}), "options.memory is 5");
  EXPECT_EQ(other, nullptr);
  expect_refused(create({.shard_width = 5}), "a shard needs options.mpi_comm or options.nccl_comm");
  ASSERT_EQ(create({.portable_schedule = 1, .workspace_budget = 10}), KLOSS_SUCCESS);
  EXPECT_NE(std::string(kloss_context_description(other)).find("portable"), std::string::npos);
  expect_refused(kloss_forward(other, &logits, nullptr, nullptr, nullptr, nullptr),
                 "budget is 10 bytes");
  kloss_context_destroy(other);
}

TEST_F(CApi, KeepsEachThreadsErrorApart) {
  expect_refused(kloss_context_check(nullptr), "the context is null");
  std::thread([&] {
    EXPECT_STREQ(kloss_last_error(), "");
    EXPECT_EQ(call(), KLOSS_SUCCESS) << kloss_last_error();
  }).join();
  expect_close({reference::evaluate(problem).loss}, loss);
}

}  // namespace
