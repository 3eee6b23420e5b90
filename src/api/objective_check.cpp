#include "api/objective_check.hpp"

#include <cmath>

#include "terms/kl.hpp"

namespace kloss::detail {
namespace {

// Within these bounds no product of the options leaves a float's range.
constexpr float least_scale = 1e-6F;
constexpr float most_scale = 1e6F;
constexpr float most_softcap = 1e20F;

void expect_within(const Checker& checker, std::string_view owner, std::string_view name,
                   float value, float least, float most) {
  if (value >= least && value <= most) return;
  checker.refuse(owner, name, " is ", value, "; it must lie in [", least, ", ", most, "]");
}

float finite_weight(const Checker& checker, std::string_view name, float weight) {
  if (!std::isfinite(weight))
    checker.refuse("objective.", name, " is ", weight, "; it must be finite");
  return weight;
}

Mapping make_mapping(const Checker& checker, std::string_view name, const Transform& transform) {
  expect_within(checker, name, ".scale", transform.scale, least_scale, most_scale);
  expect_within(checker, name, ".temperature", transform.temperature, least_scale, most_scale);
  if (transform.softcap) {
    expect_within(checker, name, ".softcap", *transform.softcap, least_scale, most_softcap);
  }
  return Mapping::of_logits(transform);
}

bool is_identity(const Transform& transform) {
  return transform.scale == 1 && !transform.softcap && transform.temperature == 1;
}

void add_labels(const Checker& checker, const Objective& objective, const Targets& targets,
                std::int64_t vocab_size, Plan& plan) {
  const float smoothing = objective.label_smoothing;
  const float weight = finite_weight(checker, "label_weight", objective.label_weight);
  expect_within(checker, "objective.", "label_smoothing", smoothing, 0, 1);
  plan.weights.log_prob = finite_weight(checker, "log_prob_weight", objective.log_prob_weight);
  plan.labels = static_cast<bool>(targets.labels);
  if (!plan.labels) {
    const char* option = smoothing != 0               ? "objective.label_smoothing"
                         : plan.weights.log_prob != 0 ? "objective.log_prob_weight"
                         : targets.class_weights      ? "targets.class_weights"
                                                      : nullptr;
    if (option != nullptr) checker.refuse(option, " needs targets.labels");
    return;
  }
  plan.weights.cross_entropy = weight;
  plan.smoothed = smoothing > 0;
  plan.label_share = 1 - smoothing;
  plan.uniform_share = static_cast<float>(smoothing / static_cast<double>(vocab_size));
}

void add_divergence(const Checker& checker, const Objective& objective, const Targets& targets,
                    Plan& plan) {
  const Divergence kind = objective.divergence;
  const float temperature = objective.divergence_temperature;
  const float weight = finite_weight(checker, "divergence_weight", objective.divergence_weight);
  expect_within(checker, "objective.", "beta", objective.beta, 0, 1);
  expect_within(checker, "objective.", "divergence_temperature", temperature, least_scale,
                most_scale);
  if (kind < Divergence::none || kind > Divergence::jsd) {
    checker.refuse("objective.divergence is ", static_cast<int>(kind), "; it must be a Divergence");
  }

  const auto* logits = std::get_if<Input>(&targets.teacher);
  const bool has_teacher = logits == nullptr || static_cast<bool>(*logits);
  if (kind == Divergence::none) {
    const char* option = has_teacher        ? "targets.teacher"
                         : temperature != 1 ? "objective.divergence_temperature"
                         : !is_identity(objective.teacher_transform) ? "objective.teacher_transform"
                                                                     : nullptr;
    if (option != nullptr) checker.refuse(option, " needs objective.divergence, which is none");
    return;
  }
  if (!has_teacher) checker.refuse("objective.divergence needs targets.teacher");

  if (!std::holds_alternative<Probabilities>(targets.teacher)) {
    plan.teacher =
        make_mapping(checker, "objective.teacher_transform", objective.teacher_transform);
  } else if (is_identity(objective.teacher_transform)) {
    plan.teacher = Mapping::of_probabilities();
  } else {
    checker.refuse("objective.teacher_transform is set; a teacher's probabilities take none");
  }

  plan.divergence = kind;
  if (kind == Divergence::jsd && objective.beta == 0) plan.divergence = Divergence::forward_kl;
  if (kind == Divergence::jsd && objective.beta == 1) plan.divergence = Divergence::reverse_kl;
  plan.weights.divergence = weight;
  plan.beta = objective.beta;
  plan.softened = temperature != 1;
  plan.softening = 1 / temperature;
  plan.soft_bits = plan.student.bits / temperature;
  KlTerm::prepare(plan);
}

}  // namespace

Plan make_plan(const Checker& checker, const Objective& objective, const Targets& targets,
               std::int64_t vocab_size) {
  Plan plan;
  plan.student = make_mapping(checker, "objective.transform", objective.transform);
  plan.weights.z_loss = finite_weight(checker, "z_weight", objective.z_weight);
  plan.weights.log_sum_exp =
      finite_weight(checker, "log_sum_exp_weight", objective.log_sum_exp_weight);
  plan.weights.entropy = finite_weight(checker, "entropy_weight", objective.entropy_weight);
  plan.entropy = plan.weights.entropy != 0;
  add_labels(checker, objective, targets, vocab_size, plan);
  add_divergence(checker, objective, targets, plan);
  return plan;
}

}  // namespace kloss::detail
