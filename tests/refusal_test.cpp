// Each refusal: its message, untouched outputs, and a context that still works.
#include <functional>

#include "support/compare.hpp"
#include "support/refusals.hpp"

namespace kloss::test {
namespace {

using Labels = std::vector<std::int64_t>;
using Call = StoredProblem;

const Problem valid{.logits = Matrix(3, 5),
                    .labels = Labels{0, 1, 2},
                    .teacher = Matrix(3, 5),
                    .mask = {true, true, true},
                    .row_weights = {1, 1, 1},
                    .class_weights = {1, 1, 1, 1, 1},
                    .divergence = reference::Divergence::jsd};

void refused(const std::string& text, const std::function<void(Call&)>& spoil,
             const Problem& problem = valid, const Layout& layout = {}) {
  for (const Place& place : places()) {
    SCOPED_TRACE(place.name + ": " + text);
    Context context = make_context(place);
    Call call(place.memory, problem, layout);
    spoil(call);
    expect_refusal(text, [&] { call.call(context); });
    EXPECT_TRUE(call.outputs_untouched());

    const Call next(place.memory, problem, layout);
    next.call(context);
    EXPECT_TRUE(next.observe() == run(place, problem, layout));
  }
}

Input& logits(Call& call) { return std::get<Input>(call.logits); }
Input& teacher(Call& call) { return std::get<Input>(call.targets.teacher); }
Output& gradient(Call& call) { return std::get<Destination>(call.gradient).array; }

Output writable(const Input& array) {
  return {const_cast<void*>(array.data),
          array.type,
          array.memory,
          array.rank,
          array.extent,
          array.stride};
}

TEST(Refusal, OfLogits) {
  refused("kloss::forward_backward: logits is missing", [](Call& c) { c.logits = Input(); });
  refused("logits has rank 1; it must have rank 2", [](Call& c) { logits(c).rank = 1; });
  refused("logits is float64; it must be float32, bfloat16 or float16",
          [](Call& c) { logits(c).type = Type::float64; });
  refused(
      "column stride of 3; a row's columns must be adjacent. Declare the view Kokkos::LayoutRight",
      [](Call& c) {
        logits(c).stride = {1, 3};
      });
  refused("logits has an extent of 3 and a stride of -5",
          [](Call& c) { logits(c).stride[0] = -5; });
  refused("logits spans", [](Call& c) { logits(c).stride[0] = std::int64_t{1} << 62; });
  refused("logits has no memory", [](Call& c) { logits(c).data = nullptr; });
  refused("logits has no columns", [](Call& c) { logits(c).extent[1] = 0; });
  refused("logits has 1073741825 columns; the most is 1073741824",
          [](Call& c) { logits(c).extent[1] = (1 << 30) + 1; });
  refused("logits has 1073741825 rows; the most is 1073741824",
          [](Call& c) { logits(c).extent[0] = (1 << 30) + 1; });
  refused("logits starts at a misaligned address",
          [](Call& c) { logits(c).data = static_cast<const char*>(logits(c).data) + 2; });
  refused(" memory; this context needs ", [](Call& c) {
    logits(c).memory = logits(c).memory == Memory::host ? Memory::device : Memory::host;
  });
}

TEST(Refusal, OfALinearSource) {
  const reference::Linear layer{Matrix(3, 4), Matrix(5, 4), std::vector<double>(5)};
  const Problem problem{
      .divergence = reference::Divergence::jsd, .linear = layer, .teacher_linear = layer};
  const auto check = [&](const std::string& text,
                         const std::function<void(Linear&, LinearGradient&)>& spoil) {
    refused(
        text,
        [&](Call& c) { spoil(std::get<Linear>(c.logits), std::get<LinearGradient>(c.gradient)); },
        problem, {.type = Type::bfloat16, .wide_gradients = true});
  };
  check("logits.weight is missing", [](auto& l, auto&) { l.weight = {}; });
  check("logits.weight is float16; it must be bfloat16",
        [](auto& l, auto&) { l.weight.type = Type::float16; });
  check("logits.weight has 3 columns; it must have 4, as the hidden states do",
        [](auto& l, auto&) { l.weight.extent[1] = 3; });
  check("logits.hidden has 0 columns", [](auto& l, auto& g) {
    g = {};
    l.hidden.extent[1] = l.weight.extent[1] = 0;
  });
  check("logits.hidden has a row stride of 0; it must be at least 4",
        [](auto& l, auto&) { l.hidden.stride[0] = 0; });
  check("logits.bias has 4 elements; it must have 5", [](auto& l, auto&) { l.bias.extent[0] = 4; });
  check("gradient.bias needs logits.bias", [](auto& l, auto&) { l.bias = {}; });
  check("gradient.weight is float16; it must be float32 or bfloat16",
        [](auto&, auto& g) { g.weight.array.type = Type::float16; });
  check("gradient.hidden has 2 rows; it must have 3, as logits.hidden does",
        [](auto&, auto& g) { g.hidden.array.extent[0] = 2; });
  check("gradient.hidden overlaps logits.hidden",
        [](auto& l, auto& g) { g.hidden = writable(l.hidden); });

  const auto teacher = [](Call& c) -> Linear& { return std::get<Linear>(c.targets.teacher); };
  refused(
      "targets.teacher.hidden has 2 rows", [&](Call& c) { teacher(c).hidden.extent[0] = 2; },
      problem);
  refused(
      "targets.teacher has 4 columns; it must have at least the vocabulary's 5",
      [&](Call& c) { teacher(c).weight.extent[0] = teacher(c).bias.extent[0] = 4; }, problem);
  refused(
      "the gradient of a Linear is a LinearGradient", [](Call& c) { c.gradient = {}; }, problem);
  refused("the gradient of stored logits is one array",
          [](Call& c) { c.gradient = LinearGradient(); });
}

TEST(Refusal, OfTargets) {
  refused("targets.labels has 2 elements; it must have 3, one for each row of the logits",
          [](Call& c) { c.targets.labels.extent[0] = 2; });
  refused("targets.labels is float32; it must be int32 or int64",
          [](Call& c) { c.targets.labels.type = Type::float32; });
  refused("targets.mask has 2 elements", [](Call& c) { c.targets.mask.extent[0] = 2; });
  refused("targets.row_weights is int32",
          [](Call& c) { c.targets.row_weights.type = Type::int32; });
  refused("targets.class_weights has 4 elements; it must have 5",
          [](Call& c) { c.targets.class_weights.extent[0] = 4; });
  refused("targets.class_weights has a stride of 0",
          [](Call& c) { c.targets.class_weights.stride[0] = 0; });
  refused("targets.class_weights needs targets.labels", [](Call& c) { c.targets.labels = {}; });
  refused("targets.teacher has 2 rows; it must have 3", [](Call& c) { teacher(c).extent[0] = 2; });
  refused("targets.teacher has 4 columns; it must have at least",
          [](Call& c) { teacher(c).extent[1] = 4; });
  refused("targets.teacher is missing", [](Call& c) { c.targets.teacher = {}; });
  refused("targets.teacher needs objective.divergence",
          [](Call& c) { c.objective.divergence = Divergence::none; });
}

TEST(Refusal, OfOptions) {
  constexpr float huge = std::numeric_limits<float>::infinity();
  refused("objective.transform.scale is 0; it must lie in [1e-06, 1e+06]",
          [](Call& c) { c.objective.transform.scale = 0; });
  refused("objective.transform.softcap is -1", [](Call& c) { c.objective.transform.softcap = -1; });
  refused("objective.teacher_transform.temperature is nan",
          [](Call& c) { c.objective.teacher_transform.temperature = std::nanf(""); });
  refused("objective.label_smoothing is 1.5; it must lie in [0, 1]",
          [](Call& c) { c.objective.label_smoothing = 1.5; });
  refused("objective.beta is -0.5", [](Call& c) { c.objective.beta = -0.5; });
  refused("objective.transform.row_temperatures needs its temperature to be left out", [](Call& c) {
    c.objective.transform = {.temperature = 2, .row_temperatures = c.targets.row_weights};
  });
  refused("objective.distillation_temperature is 0",
          [](Call& c) { c.objective.distillation_temperature = 0; });
  refused("objective.z_weight is inf; it must be finite",
          [](Call& c) { c.objective.z_weight = huge; });
  refused("objective.vocab_size is 6; it must lie in [1, 5]",
          [](Call& c) { c.objective.vocab_size = 6; });
  refused("objective.divergence is 99", [](Call& c) { c.objective.divergence = Divergence{99}; });
  refused("objective.reduction is 3", [](Call& c) { c.objective.reduction = Reduction{3}; });
  refused("upstream.loss is 1e+39; it must be finite as a float32",
          [](Call& c) { c.upstream.loss = 1e39; });
  refused("objective.vocab_size is 0", [](Call& c) { c.objective.vocab_size = 0; });
  refused("objective.divisor is inf", [](Call& c) { c.objective.divisor = huge; });
  refused("objective.divisor has 3 elements; it must be a scalar",
          [](Call& c) { c.objective.divisor = c.targets.row_weights; });
  refused("objective.divisor needs Reduction::sum or Reduction::mean", [](Call& c) {
    c.objective.divisor = 2;
    c.objective.reduction = Reduction::none;
  });
  refused("probabilities take only one temperature", [](Call& c) {
    c.targets.teacher = Probabilities{teacher(c)};
    c.objective.teacher_transform.scale = 2;
  });
}

TEST(Refusal, OfATeacherThatTheCallLeavesInDoubt) {
  const Problem dense{
      .logits = Matrix(3, 5), .teacher = Matrix(3, 5), .divergence = reference::Divergence::jsd};
  const auto with = [](const Transform& student) {
    return Objective{.divergence = Divergence::jsd, .transform = student};
  };
  for (const Transform& student : {Transform{.scale = 2}, {.softcap = 30.0F}, {.temperature = 2}}) {
    refused(
        "objective.teacher_transform is not", [&](Call& c) { c.objective = with(student); }, dense);
  }
  refused(
      "give it as objective.distillation_temperature",
      [&](Call& c) {
        c.targets.teacher = Probabilities{teacher(c)};
        c.objective = with({.temperature = 2});
      },
      dense);
  Problem wider = dense;
  wider.teacher = Matrix(3, 8);
  wider.vocab_size = 5;
  refused(
      "targets.teacher has 8 columns, and the student 5",
      [](Call& c) { c.objective.vocab_size.reset(); }, wider);
}

TEST(Refusal, OfOptionsThatWouldBeDropped) {
  const Problem bare{.logits = Matrix(3, 5), .weights = {1, 1}};
  refused(
      "objective.label_smoothing needs targets.labels",
      [](Call& c) { c.objective.label_smoothing = 0.1F; }, bare);
  refused(
      "objective.log_prob_weight needs targets.labels",
      [](Call& c) { c.objective.log_prob_weight = 1; }, bare);
  refused(
      "objective.teacher_transform.scale needs objective.divergence",
      [](Call& c) { c.objective.teacher_transform.scale = 2; }, bare);
  refused(
      "objective.distillation_temperature needs objective.divergence",
      [](Call& c) { c.objective.distillation_temperature = 2; }, bare);
  refused(
      "outputs.rows.log_prob needs targets.labels",
      [](Call& c) { std::swap(c.outputs.rows.log_prob, c.outputs.rows.entropy); }, bare);
  refused(
      "outputs.reduced.divergence needs objective.divergence",
      [](Call& c) { std::swap(c.outputs.reduced.divergence, c.outputs.reduced.entropy); }, bare);
  refused(
      "upstream.rows.cross_entropy needs targets.labels",
      [](Call& c) { c.upstream.rows.cross_entropy = c.outputs.rows.entropy; }, bare);
}

TEST(Refusal, OfOutputs) {
  refused("outputs.loss has rank 0; it must have rank 1",
          [](Call& c) { c.objective.reduction = Reduction::none; });
  refused("outputs.loss has 3 elements; it must be a scalar",
          [](Call& c) { c.outputs.loss = c.outputs.rows.entropy; });
  refused("outputs.reduced.cross_entropy needs Reduction::sum or Reduction::mean", [](Call& c) {
    c.objective.reduction = Reduction::none;
    c.outputs.loss = {};
  });
  refused("outputs.argmax is float32", [](Call& c) { c.outputs.argmax.type = Type::float32; });
  refused("upstream.loss has 3 elements", [](Call& c) { c.upstream.loss = c.targets.row_weights; });
  refused("gradient is missing", [](Call& c) { c.gradient = {}; });
  refused("gradient is bfloat16; it must be float32",
          [](Call& c) { gradient(c).type = Type::bfloat16; });
  refused("gradient has 4 columns; it must have 5", [](Call& c) { gradient(c).extent[1] = 4; });
  const Layout split{.path = Path::forward_then_backward};
  refused(
      "kloss::forward: saved has 4 columns; it must have 16",
      [](Call& c) { c.saved.extent[1] = 4; }, valid, split);
  refused(
      "saved has a row stride of 17", [](Call& c) { c.saved.stride[0] = 17; }, valid, split);
}

TEST(Refusal, OfOverlap) {
  refused("gradient overlaps logits", [](Call& c) {
    gradient(c) = writable(logits(c));
    gradient(c).data = static_cast<float*>(gradient(c).data) + 1;
  });
  refused("gradient overlaps targets.teacher", [](Call& c) { c.gradient = writable(teacher(c)); });
  refused("targets.teacher overlaps logits", [](Call& c) {
    c.gradient = writable(logits(c));
    c.targets.teacher = logits(c);
  });
  refused("gradient is added to the logits themselves",
          [](Call& c) { c.gradient = add_to(writable(logits(c))); });
  refused("gradient overlaps itself", [](Call& c) { gradient(c).stride[0] = 4; });
  refused("outputs.rows.entropy overlaps outputs.rows.z_loss",
          [](Call& c) { c.outputs.rows.entropy = c.outputs.rows.z_loss; });
}

TEST(Refusal, OfAWorkspaceThatOverlapsAnArgument) {
  const Problem problem{.logits = Matrix(3, 4000), .labels = Labels{0, 1, 2}};
  for (const Place& place : places()) {
    Context context = make_context(place);
    Call call(place.memory, problem);
    const std::pair<const char*, const void*> arguments[] = {
        {"logits", static_cast<const char*>(logits(call).data) + 9000},
        {"gradient", gradient(call).data}};
    for (const auto& [name, memory] : arguments) {
      context.use_workspace(const_cast<void*>(memory), 30000);
      expect_refusal(std::string("the workspace overlaps ") + name, [&] { call.call(context); });
      EXPECT_TRUE(call.outputs_untouched());
    }

    // The part of it that a call does not use may be anything.
    const auto bytes = context.workspace_bytes([&] { call.call(context); });
    const GuardedArray both(place.memory, Type::float32, {bytes / 4 + 1});
    call.outputs.loss.data = static_cast<char*>(both.array().data) + bytes;
    context.use_workspace(both.array().data, bytes + 4);
    call.call(context);
    EXPECT_NEAR(both.read().back(), std::log(4000), 1e-5);
    context.use_workspace(static_cast<char*>(both.array().data) + 4, bytes);
    expect_refusal("the workspace overlaps outputs.loss", [&] { call.call(context); });
  }
}

TEST(Refusal, SparesTwoHalvesOfOneBuffer) {
  for (const Place& place : places()) {
    Context context = make_context(place);
    const GuardedArray both(place.memory, Type::float32, {2, 4}, std::vector<double>(8));
    Output left = both.array();
    left.extent[1] = 2;
    Output right = left;
    right.data = static_cast<float*>(left.data) + 2;
    forward_backward(context, left, {}, {.log_sum_exp_weight = 1}, {}, right);
    EXPECT_EQ(both.read(), (std::vector<double>{0, 0, 0.25, 0.25, 0, 0, 0.25, 0.25}));
  }
}

TEST(Refusal, OfBackwardWithoutSavedStatistics) {
  const Place& place = places()[0];
  Context context = make_context(place);
  const Call c(place.memory, valid);
  expect_refusal("kloss::backward: saved is missing",
                 [&] { backward(context, c.logits, c.targets, c.objective, {}, {}, c.gradient); });
  EXPECT_TRUE(c.outputs_untouched());
}

TEST(Refusal, OfALabelOutsideTheVocabulary) {
  for (const std::int64_t label : {std::int64_t{2}, std::int64_t{-1}, std::int64_t{1} << 32}) {
    // Column 2 exists, but is padding.
    Problem problem{
        .logits = Matrix(300, 3), .labels = Labels(300), .class_weights = {1, 1}, .vocab_size = 2};
    problem.labels->at(170) = label;
    problem.labels->at(299) = 9;
    const std::string text =
        "holds " + std::to_string(label) + " in row 170; a label must lie in [0, 2)";
    for (const Place& place : places()) {
      SCOPED_TRACE(place.name);
      Context context = make_context(place);
      const Call call(place.memory, problem);
      if (place.memory == Memory::host) {
        expect_refusal(text, [&] { call.call(context); });
        EXPECT_TRUE(call.outputs_untouched());
      } else {
        call.call(context);
        // A later call's good labels must not hide the fault.
        expect_refusal(text, [&] {
          Call(place.memory, valid).call(context);
          context.check();
        });
        const Observed observed = call.observe();
        EXPECT_TRUE(std::isnan(observed.loss[0]));
        EXPECT_EQ(observed.gradient[170 * 3], 0);
        EXPECT_EQ(observed.gradient[170 * 3 + 1], 0);
        EXPECT_LT(observed.gradient[0], 0);
      }
      EXPECT_NO_THROW(context.check());
    }
  }
}

}  // namespace
}  // namespace kloss::test
