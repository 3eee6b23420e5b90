#include "api/c_arguments.hpp"

#include "terms/plan.hpp"

namespace kloss::detail {
namespace {

static_assert(KLOSS_BOOL - KLOSS_FLOAT32 == static_cast<int>(Type::boolean));
static_assert(KLOSS_JSD == static_cast<int>(Divergence::jsd));
static_assert(KLOSS_MEAN == static_cast<int>(Reduction::mean));
static_assert(KLOSS_SAVED_WIDTH == saved_width);

Transform transform(const kloss_transform& given) {
  return {given.scale, given.softcap != 0 ? std::optional(given.softcap) : std::nullopt,
          given.temperature};
}

}  // namespace

template <class CArray>
auto CArguments::terms(const CArray (&given)[KLOSS_TERM_CAPACITY], int rank) const {
  Terms<decltype(array(given[0], rank))> result;
  int index = 0;
  for_each_term([&](auto& term) { term = array(given[index++], rank, rank == 0 ? 1 : rows_); },
                result);
  for (; index < KLOSS_TERM_CAPACITY; ++index) {
    if (given[index].type != KLOSS_ABSENT) refuse(verb_, "this library has no term number ", index);
  }
  return result;
}

Teacher CArguments::source(const char* name, const kloss_source& given) const {
  const Input values = array(given.values, 2, given.rows, given.width);
  const Linear linear{array(given.hidden, 2, given.rows, given.features),
                      array(given.weight, 2, given.width, given.features),
                      array(given.bias, 1, given.width), given.round_logits != 0};
  if (linear.hidden || linear.weight || linear.bias || linear.round_logits) {
    if (values || given.probabilities != 0)
      refuse(verb_, name, " is both stored and a linear layer");
    return linear;
  }
  return given.probabilities != 0 ? Teacher(Probabilities{values}) : Teacher(values);
}

Logits CArguments::logits(const kloss_source* given) {
  student_ = complete(verb_, "logits", given, student_);
  rows_ = student_.rows;
  const Teacher made = source("logits", student_);
  if (student_.probabilities != 0)
    refuse(verb_, "logits.probabilities is set; only a teacher's may be");
  const auto* linear = std::get_if<Linear>(&made);
  return linear != nullptr ? Logits(*linear) : Logits(std::get<Input>(made));
}

Factor CArguments::factor(const kloss_factor& given, int rank) const {
  const Input values = array(given.array, rank, rank == 0 ? 1 : rows_);
  if (given.number == nullptr) return values;
  if (values) refuse(verb_, "a factor has both a number and an array");
  return *given.number;
}

Objective CArguments::objective(const kloss_objective* given) {
  const kloss_objective c = complete(verb_, "objective", given, KLOSS_OBJECTIVE_INIT);
  loss_rank_ = c.reduction == KLOSS_NO_REDUCTION ? 1 : 0;
  return {.label_weight = c.label_weight,
          .label_smoothing = c.label_smoothing,
          .z_weight = c.z_weight,
          .log_sum_exp_weight = c.log_sum_exp_weight,
          .log_prob_weight = c.log_prob_weight,
          .entropy_weight = c.entropy_weight,
          .divergence = static_cast<Divergence>(c.divergence),
          .divergence_weight = c.divergence_weight,
          .beta = c.beta,
          .divergence_temperature = c.divergence_temperature,
          .transform = transform(c.transform),
          .teacher_transform = transform(c.teacher_transform),
          .vocab_size = c.vocab_size != 0 ? std::optional(c.vocab_size) : std::nullopt,
          .reduction = static_cast<Reduction>(c.reduction),
          .divisor = factor(c.divisor)};
}

Targets CArguments::targets(const kloss_targets* given) const {
  const kloss_targets c = complete(verb_, "targets", given, KLOSS_TARGETS_INIT);
  const char* const teacher = "targets.teacher";
  return {.labels = array(c.labels, 1, rows_),
          .teacher = source(teacher, complete(verb_, teacher, c.teacher, KLOSS_SOURCE_INIT)),
          .mask = array(c.mask, 1, rows_),
          .row_weights = array(c.row_weights, 1, rows_),
          .class_weights = array(c.class_weights, 1, c.class_count),
          .ignore_index = c.ignore_index,
          .skip_dropped_rows = c.skip_dropped_rows != 0};
}

Outputs CArguments::outputs(const kloss_outputs* given) const {
  const kloss_outputs c = complete(verb_, "outputs", given, KLOSS_OUTPUTS_INIT);
  return {.loss = array(c.loss, loss_rank_, loss_rank_ == 0 ? 1 : rows_),
          .rows = terms(c.rows, 1),
          .reduced = terms(c.reduced, 0),
          .argmax = array(c.argmax, 1, rows_),
          .count = array(c.count, 0)};
}

Upstream CArguments::upstream(const kloss_upstream* given) const {
  const kloss_upstream c = complete(verb_, "upstream", given, KLOSS_UPSTREAM_INIT);
  return {factor(c.loss, loss_rank_), terms(c.rows, 1)};
}

Destination CArguments::destination(const kloss_destination& given, int rank, std::int64_t rows,
                                    std::int64_t columns) const {
  const Output values = array(given.array, rank, rows, columns);
  return given.accumulate != 0 ? add_to(values) : values;
}

Gradient CArguments::gradient(const kloss_gradient* given) const {
  const kloss_gradient c = complete(verb_, "gradient", given, KLOSS_GRADIENT_INIT);
  const Destination values = destination(c.values, 2, rows_, student_.width);
  const LinearGradient linear{destination(c.hidden, 2, rows_, student_.features),
                              destination(c.weight, 2, student_.width, student_.features),
                              destination(c.bias, 1, student_.width, 1), c.partial_hidden != 0};
  const bool has_layer = linear.hidden.array || linear.weight.array || linear.bias.array;
  if (values.array && has_layer)
    refuse(verb_, "gradient has both values and parts of a linear layer");
  if (values.array || (!has_layer && student_.hidden.type == KLOSS_ABSENT)) return values;
  return linear;
}

Output CArguments::saved(const float* given) const {
  if (given == nullptr && rows_ > 0) return {};
  return array(kloss_output{const_cast<float*>(given), KLOSS_FLOAT32}, 2, rows_, saved_width);
}

}  // namespace kloss::detail
