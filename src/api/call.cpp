#include "api/call.hpp"

#include "api/checks/check_fields.hpp"
#include "api/compact_form.hpp"
#include "api/skipping.hpp"

namespace kloss::detail {
namespace {

bool has_temperature(const Transform& transform) {
  return transform.temperature != 1 || transform.row_temperatures;
}

bool is_identity(const Transform& transform) {
  return transform.scale == 1 && !transform.softcap && !has_temperature(transform);
}

/// Only the caller knows whether the student's transform is meant for the teacher too.
void expect_teacher_transform(const Request& request, const Checker& checker) {
  const Objective& objective = request.objective;
  if (objective.divergence == Divergence::none || objective.teacher_transform.stated ||
      !is_identity(objective.teacher_transform)) {
    return;
  }
  constexpr const char* state_none =
      "`set objective.teacher_transform = {} (in C, teacher_transform_stated)`";
  if (request.teacher.probabilities || request.targets.teacher_log_probs) {
    if (!has_temperature(objective.transform)) return;
    checker.refuse(
        "`objective.transform.temperature` would soften the student alone, since the teacher gives "
        "no logits. To soften both, give it as `objective.distillation_temperature`. If the "
        "teacher's values were taken at that temperature, ",
        state_none);
  }
  if (is_identity(objective.transform)) return;
  checker.refuse(
      "`objective.transform` is set, but `objective.teacher_transform` is not. Give it the "
      "teacher's own scale, cap and temperature, or for none, ",
      state_none);
}

/// Checks the tail against the other options.
TopKTeacher top_k_teacher(const Objective& objective, const Checker& checker) {
  const double temperature = double{objective.teacher_transform.temperature} *
                             objective.distillation_temperature.value_or(1);
  const TopKTeacher teacher{objective.tail, objective.tail_floor, 1 / temperature};
  if (teacher.is_normalised()) return teacher;
  // One temperature may be the rounded inverse of the other, which leaves the teacher unsoftened.
  if (std::abs(temperature - 1) < 1e-6) return {objective.tail, objective.tail_floor};
  checker.refuse(
      objective.distillation_temperature ? "`objective.distillation_temperature`"
                                         : "`objective.teacher_transform.temperature`",
      " needs `objective.tail` to be zero or renormalize, since a top-k does not tell its "
      "other columns' share at another temperature");
}

ChosenCall chosen_call(const Request& request, const Checker& checker, std::int64_t vocab_size) {
  const auto count = [](const Input& ids) { return ids ? static_cast<int>(ids.extent[1]) : 0; };
  if (const Input& among = request.targets.among) {
    return {.count = count(among) + 1,
            .ids = matrix_of(among),
            .vocab_size = vocab_size,
            .is_among = true,
            .restricts = true};
  }
  return {
      count(request.targets.ids),
      matrix_of(request.targets.ids),
      matrix_of(request.targets.teacher_log_probs),
      matrix_of(request.upstream.log_probs),
      matrix_of(request.outputs.log_probs),
      request.targets.teacher_log_probs ? top_k_teacher(request.objective, checker) : TopKTeacher{},
      vocab_size,
      count(request.outputs.top_ids),
      matrix_of(request.outputs.top_ids),
      matrix_of(request.outputs.top_log_probs)};
}

/// See LinearCall::has_student_terms.
bool has_student_terms(const Request& request, const LossSpec& spec) {
  int others = 0;
  const auto count = [&](float weight, const Output& rows, const Output& reduced) {
    others += weight != 0 || rows || reduced ? 1 : 0;
  };
  Terms<float> weights = spec.weights;
  Terms<Output> reduced = request.outputs.reduced;
  weights.divergence = 0;
  reduced.divergence = {};
  for_each_term(count, weights, request.outputs.rows, reduced);
  return others > 0 || spec.argmax || spec.moments;
}

/// Whether a call needs no logit but those at a top-k teacher's ids. A later `backward` might.
bool needs_only_ids(const Request& request, const LossSpec& spec) {
  return spec.has_top_k() && request.objective.tail == Tail::renormalize &&
         request.logits.is_linear() && !request.saved && !request.logits.layer.kept &&
         !has_student_terms(request, spec) && !request.has_term_upstream() &&
         !request.outputs.log_probs && !request.outputs.top_ids;
}

LossSpec make_spec(const Request& request, std::int64_t vocab_size) {
  const Objective& objective = request.objective;
  const Outputs& outputs = request.outputs;
  LossSpec spec{.student = LogitMap::of_logits(objective.transform)};
  spec.labels = static_cast<bool>(request.targets.labels);
  if (request.verb != Verb::token_loss) {
    spec.weights = {spec.labels ? objective.label_weight : 0,
                    objective.z_weight,
                    objective.log_sum_exp_weight,
                    objective.log_prob_weight,
                    objective.entropy_weight,
                    objective.divergence != Divergence::none ? objective.divergence_weight : 0};
  }
  spec.row_temperatures =
      objective.transform.row_temperatures || objective.teacher_transform.row_temperatures;
  spec.smoothed = objective.label_smoothing > 0;
  spec.label_share = 1 - objective.label_smoothing;
  spec.uniform_share =
      static_cast<float>(objective.label_smoothing / static_cast<double>(vocab_size));
  spec.class_weights = static_cast<const float*>(vector_of(request.targets.class_weights).data);
  spec.argmax = static_cast<bool>(outputs.argmax);
  spec.moments = outputs.mean_logit || outputs.log_sum_squares;
  // The mean of u needs the cap's more accurate form.
  if (spec.moments && spec.student.curve == Curve::capped) spec.student.high_cap = true;
  // When `forward` saves, it cannot know which terms will get an upstream gradient.
  spec.entropy = objective.entropy_weight != 0 || outputs.rows.entropy || outputs.reduced.entropy ||
                 request.upstream.rows.entropy ||
                 (request.verb != Verb::backward && request.saved && request.saves_all_terms);
  if (objective.divergence == Divergence::none) return spec;
  spec.teacher = request.teacher.probabilities
                     ? LogitMap::of_probabilities(objective.teacher_transform.temperature)
                     : LogitMap::of_logits(objective.teacher_transform);
  spec.teacher.bits /= objective.distillation_temperature.value_or(1);
  set_divergence(spec, objective.divergence, objective.distillation_temperature.value_or(1),
                 objective.beta);
  return spec;
}

/// A BLAS wants a pitch of at least a row's length, even if there is one row.
Matrix operand_of(const Input& array) {
  Matrix matrix = matrix_of(array);
  if (array.rank == 2 && array.extent[0] < 2) matrix.pitch = array.extent[1];
  return matrix;
}

std::optional<LinearSource> linear_source(const Checker& checker, const char* name,
                                          const Source& source) {
  if (!source.is_linear()) return std::nullopt;
  const Linear& layer = source.layer;
  const std::int64_t features = layer.hidden.extent[1];
  if (features < 1 || features > most_columns) {
    checker.refuse(Name{{name}, ".hidden"}, " has ", features, " columns; it must have from 1 to ",
                   most_columns);
  }
  return {{{operand_of(layer.hidden), operand_of(layer.weight), matrix_of(layer.bias),
            static_cast<int>(features), layer.round_logits ? layer.hidden.type : Type::float32,
            layer.allow_tf32},
           layer.kept ? std::optional(operand_of(layer.kept)) : std::nullopt,
           layer.kept ? layer.kept.extent[0] : 0}};
}

std::optional<Sink> sink(const Destination& destination) {
  if (!destination.array) return std::nullopt;
  return Sink{operand_of(destination.array), destination.accumulate};
}

PrepareJob prepare_job(const Request& request, const LossSpec& spec, std::int64_t vocab_size,
                       bool sharded) {
  const Factor& divisor = request.objective.divisor;
  const Upstream& upstream = request.upstream;
  const bool term_upstream = request.has_term_upstream();
  return {.reduction = {spec.weights, request.objective.reduction == Reduction::mean && !divisor,
                        value_of(divisor), term_upstream},
          .labels = vector_of(request.targets.labels),
          .mask = vector_of(request.targets.mask),
          .row_weights = {vector_of(request.targets.row_weights)},
          .student_temperatures = {vector_of(request.objective.transform.row_temperatures)},
          .teacher_temperatures = {vector_of(request.objective.teacher_transform.row_temperatures)},
          .class_weights = spec.class_weights,
          .smoothed = spec.smoothed,
          .ignore_index = request.targets.ignore_index,
          .vocab_size = vocab_size,
          .upstream = value_of(upstream.loss, term_upstream ? 0 : 1),
          .term_upstream = vectors_of(upstream.rows),
          .tells_shards = sharded && request.verb != Verb::backward};
}

}  // namespace

Call check_request(const Request& request, Checker& checker, const Ranks* ranks,
                   const Resources& resources) {
  Call call{.work = request.work()};
  Block& block = call.block;
  const std::int64_t vocab_size = check_fields(request, checker, ranks, block);
  expect_teacher_transform(request, checker);
  block.spec = make_spec(request, vocab_size);
  call.chosen = chosen_call(request, checker, vocab_size);
  if (request.targets.teacher_log_probs) set_top_k(block.spec, call.chosen.teacher);
  if (block.spec.top_k == Divergence::reverse_kl && request.objective.tail == Tail::zero) {
    checker.refuse(
        "`objective.tail` is zero, with which a reverse KL is infinite; choose bucket or "
        "renormalize");
  }
  block.student = matrix_of(request.logits.values);
  block.teacher = matrix_of(request.teacher.values);
  block.gradient = matrix_of(request.gradient.array);
  block.accumulate = request.gradient.accumulate;

  const LinearGradient& layer = request.layer_gradient;
  call.linear = {linear_source(checker, "logits", request.logits),
                 linear_source(checker, "targets.teacher", request.teacher),
                 sink(layer.hidden),
                 sink(layer.weight),
                 sink(layer.bias),
                 layer.partial_hidden};
  call.chosen.restricts |= needs_only_ids(request, block.spec);
  call.linear.restricts = call.chosen.restricts;
  if (call.linear) call.linear.skipping = skipping_of(request, call, resources);
  call.linear.entropy_gradient =
      call.work.gradient && (block.spec.weights.entropy != 0 || request.upstream.rows.entropy);
  call.linear.z_loss_gradient = block.spec.weights.z_loss != 0 || request.upstream.rows.z_loss;
  if (call.linear.student && !call.linear.restricts) {
    call.linear.has_student_terms = has_student_terms(request, block.spec);
    call.linear.compact_form = compact_form(request, checker, call, resources);
  }
  call.prepare = prepare_job(request, block.spec, vocab_size, ranks != nullptr);
  const Outputs& outputs = request.outputs;
  call.finish = {.spec = block.spec,
                 .rows = vectors_of(outputs.rows),
                 .reduced = vectors_of(outputs.reduced),
                 .argmax = vector_of(outputs.argmax),
                 .count = vector_of(outputs.count),
                 .mean_logit = vector_of(outputs.mean_logit),
                 .log_sum_squares = vector_of(outputs.log_sum_squares),
                 .vocab_size = vocab_size,
                 .divergence_in_tasks = block.spec.has_top_k()};
  (request.objective.reduction == Reduction::none ? call.finish.row_loss : call.finish.loss) =
      vector_of(outputs.loss);
  call.saved = static_cast<PackedStatistics*>(request.saved.data);
  return call;
}

}  // namespace kloss::detail
