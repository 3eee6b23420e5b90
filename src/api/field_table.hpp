// The table of fields. It lists each option and array once, with its name, type, shape and limits,
// whether shards must agree on it, and its members in the C++ and the C structs. The checks, the
// shards' comparison, the plans' keys, the C API and the Python binding all walk it.
#pragma once

#include <cfloat>

#include "api/field_types.hpp"
#include "api/request.hpp"
#include "terms/top_k_teacher.hpp"

namespace kloss::detail {

inline constexpr CRequest no_c_request{};

/// Calls `visit(field, member of the request, member of the C request)` for each field. A field
/// may depend on the values of earlier fields, which `visit` may have just filled in.
template <class AnyRequest, class Visit>
class FieldTable {
 public:
  FieldTable(AnyRequest& request, Visit& visit, const CRequest& in_c = no_c_request)
      : r(request), c(in_c), visit_(visit) {}

  void walk() const {
    student();
    rest();
  }

  void student() const {
    source({{}, "logits"}, {"logits.", ""}, r.logits, c.logits,
           {&Sizes::rows, &Sizes::width, &Sizes::features}, nullptr, true);
  }

  void rest() const {
    targets();
    objective();
    outputs();
    gradients();
  }

 private:
  static constexpr double most_softcap = 1e20F;

  struct ModelAxes {
    std::int64_t Sizes::*rows, Sizes::*width, Sizes::*features;
  };

  void source(const Name& name, const Owner& of, auto& given, const kloss_source& in_c,
              const ModelAxes& size, const char* lacks, bool required) const {
    const Extent rows{size.rows, each_row};
    const Extent width{size.width};
    const Extent features{size.features, "as the hidden states do: it is [vocabulary, hidden]"};
    const bool linear = given.is_linear();
    auto& layer = given.layer;
    array(name, given.values, in_c.values, logit_types, {2, {rows, width}}, Agree::shape,
          linear ? "to be either stored or a linear layer" : lacks, required && !linear);
    array({of, "hidden"}, layer.hidden, in_c.hidden, logit_types, {2, {rows, {size.features}}},
          Agree::shape, lacks, linear, Spacing::separate_rows);
    array({of, "weight"}, layer.weight, in_c.weight, Types::of(layer.hidden.type),
          {2, {width, features}}, Agree::shape, lacks, linear, Spacing::separate_rows);
    array({of, "bias"}, layer.bias, in_c.bias, or_float(layer.hidden), like_bias(size.width),
          Agree::presence, lacks, false, Spacing::packed);
    const char* const cannot_keep = !linear || &given != &r.logits ? "to be of the student's layer"
                                    : r.work().both()              ? "forward and backward apart"
                                    : r.targets.among ? "`targets.among` to be left out"
                                                      : nullptr;
    array({of, "kept"}, layer.kept, in_c.kept, Types::of(Type::float32, Type::bfloat16),
          {2,
           {{&Sizes::kept_rows, "at least one and at most all of the logits' rows"},
            {size.width, "the weight's rows up to a multiple of 8", 0, 8}}},
          Agree::shape, cannot_keep, false, Spacing::separate_rows);
    option({{of, "allow_tf32"}}, layer.allow_tf32, in_c.allow_tf32);
    option(
        {.name = {of, "round_logits"}, .lacks = linear ? nullptr : "a linear layer", .neutral = 0},
        layer.round_logits, in_c.round_logits);
    option({.name = {of, "probabilities"},
            .lacks = linear || &given == &r.logits ? "to be of a teacher's stored values" : nullptr,
            .neutral = 0},
           given.probabilities, in_c.probabilities);
  }

  void targets() const {
    const Owner of{"targets.", ""};
    auto& given = r.targets;
    const auto& in_c = c.targets;
    const Shape classes{1, {{&Sizes::classes, "one for each class of the vocabulary"}}};
    option({{{"objective.", ""}, "divergence"}}, r.objective.divergence, c.objective.divergence);
    array({of, "ids"}, given.ids, in_c.ids, index_types, each_of({&Sizes::ids}), Agree::values,
          other_verb());
    array({of, "teacher_log_probs"}, given.teacher_log_probs, in_c.teacher_log_probs, logit_types,
          per_id(), Agree::values, no_ids() != nullptr ? no_ids() : no_divergence());
    source({of, "teacher"}, {"targets.teacher.", "teacher_"}, r.teacher, c.teacher,
           {&Sizes::teacher_rows, &Sizes::teacher_width, &Sizes::teacher_features},
           given.ids ? "`targets.ids` to be left out" : no_divergence(),
           no_divergence() == nullptr && !given.teacher_log_probs);
    array({of, "labels"}, given.labels, in_c.labels, index_types, per_row(), Agree::values);
    array({of, "mask"}, given.mask, in_c.mask,
          Types::of(Type::boolean, Type::int32, Type::int64, Type::float32), per_row(),
          Agree::values);
    array({of, "row_weights"}, given.row_weights, in_c.row_weights, float_type, per_row(),
          Agree::values);
    array({of, "class_weights"}, given.class_weights, in_c.class_weights, float_type, classes,
          Agree::values, no_labels(), false, Spacing::packed);
    const bool has_other_softmax = given.ids || no_divergence() == nullptr;
    array({of, "among"}, given.among, in_c.among, index_types, each_of({&Sizes::among}),
          Agree::values,
          has_other_softmax ? "a call without `targets.ids` or a teacher" : no_labels());
    option({{of, "ignore_index"}}, given.ignore_index, in_c.ignore_index);
    option({{of, "skip_dropped_rows"}}, given.skip_dropped_rows, in_c.skip_dropped_rows);
  }

  void objective() const {
    const Owner of{"objective.", ""};
    auto& given = r.objective;
    const auto& in_c = c.objective;
    const auto weight = [&](const char* name, const char* lacks = nullptr, double neutral = 0) {
      if (r.verb == Verb::token_loss) lacks = other_verb();
      return OptionField{{of, name}, -FLT_MAX, FLT_MAX, lacks, neutral};
    };
    option(weight("label_weight", nullptr, 1), given.label_weight, in_c.label_weight);
    option({{of, "label_smoothing"}, 0, 1, no_labels(), 0}, given.label_smoothing,
           in_c.label_smoothing);
    option(weight("z_weight"), given.z_weight, in_c.z_weight);
    option(weight("log_sum_exp_weight"), given.log_sum_exp_weight, in_c.log_sum_exp_weight);
    option(weight("log_prob_weight", no_labels()), given.log_prob_weight, in_c.log_prob_weight);
    option(weight("entropy_weight"), given.entropy_weight, in_c.entropy_weight);
    option(weight("divergence_weight", nullptr, 1), given.divergence_weight,
           in_c.divergence_weight);
    option({{of, "beta"}, 0, 1}, given.beta, in_c.beta);
    const char* const no_top_k =
        r.targets.teacher_log_probs ? nullptr : "`targets.teacher_log_probs`";
    option({.name = {of, "tail"}, .lacks = no_top_k, .neutral = 0}, given.tail, in_c.tail);
    option({{of, "tail_floor"}, 0, 1, no_top_k, Objective{}.tail_floor}, given.tail_floor,
           in_c.tail_floor);
    option({{of, "distillation_temperature"}, least_scale, most_scale, no_divergence()},
           given.distillation_temperature, in_c.distillation_temperature);
    transform({"objective.transform.", ""}, given.transform, in_c.transform, nullptr, nullptr);
    const Owner of_teacher{"objective.teacher_transform.", "teacher_"};
    transform(of_teacher, given.teacher_transform, in_c.teacher_transform, no_divergence(),
              r.teacher.probabilities
                  ? "a teacher's logits; probabilities take only one temperature"
              : no_top_k == nullptr ? "a teacher's logits; a top-k takes only one temperature"
                                    : no_divergence());
    option({.name = {of_teacher, "stated"}, .agree = Agree::nothing},
           given.teacher_transform.stated, in_c.teacher_transform_stated);
    option({{of, "vocab_size"}}, given.vocab_size, in_c.vocab_size);
    option({{of, "reduction"}}, given.reduction, in_c.reduction);
    option({{of, "divisor"}, -DBL_MAX, DBL_MAX, no_reduction()}, given.divisor.number,
           in_c.divisor);
    array({of, "divisor"}, given.divisor.array, in_c.divisor.array,
          Types::of(Type::float32, Type::float64, Type::int32, Type::int64), {}, Agree::values,
          no_reduction());
  }

  /// `lacks` applies to the temperature, and `no_logits` to the other members.
  void transform(const Owner& of, auto& given, const kloss_transform& in_c, const char* lacks,
                 const char* no_logits) const {
    option({{of, "scale"}, least_scale, most_scale, no_logits, 1}, given.scale, in_c.scale);
    option({{of, "softcap"}, least_scale, most_softcap, no_logits}, given.softcap, in_c.softcap);
    option({{of, "temperature"}, least_scale, most_scale, lacks, 1}, given.temperature,
           in_c.temperature);
    array({of, "row_temperatures"}, given.row_temperatures, in_c.row_temperatures, float_type,
          per_row(), Agree::values,
          given.temperature != 1 ? "its temperature to be left out" : no_logits);
  }

  void outputs() const {
    const Owner of{"outputs.", ""};
    auto& given = r.outputs;
    const auto& in_c = c.outputs;
    const char* const saved_columns = r.targets.ids
                                          ? "which is `kloss::saved_width` and one for each id"
                                          : "which is `kloss::saved_width`";
    const Extent with_among{
        &Sizes::among,
        "which is `kloss::saved_width`, one for each of `targets.among`, and one more",
        saved_width + 1};
    const Shape saved =
        each_of(r.targets.among ? with_among : Extent{&Sizes::ids, saved_columns, saved_width});
    array({of, "loss"}, given.loss, in_c.loss, float_type, no_reduction() ? per_row() : Shape{},
          Agree::nothing);
    terms({"outputs.rows.", "rows."}, per_row(), Agree::presence, nullptr, given.rows, in_c.rows);
    terms({"outputs.reduced.", "reduced."}, {}, Agree::presence, no_reduction(), given.reduced,
          in_c.reduced);
    array({of, "argmax"}, given.argmax, in_c.argmax, index_types, per_row(), Agree::presence);
    array({of, "count"}, given.count, in_c.count, index_types, {}, Agree::nothing);
    array({of, "log_probs"}, given.log_probs, in_c.log_probs, float_type, per_id(), Agree::nothing,
          no_ids());
    array({of, "mean_logit"}, given.mean_logit, in_c.mean_logit, float_type, per_row(),
          Agree::presence);
    array({of, "log_sum_squares"}, given.log_sum_squares, in_c.log_sum_squares, float_type,
          per_row(), Agree::presence);
    array({of, "top_ids"}, given.top_ids, in_c.top_ids, index_types, each_of({&Sizes::top}),
          Agree::shape,
          r.targets.among           ? "`targets.among` to be left out"
          : r.verb == Verb::forward ? nullptr
                                    : "forward and backward apart");
    array({of, "top_log_probs"}, given.top_log_probs, in_c.top_log_probs, float_type,
          each_of({&Sizes::top, "as `outputs.top_ids` does"}), Agree::nothing,
          given.top_ids ? nullptr : "`outputs.top_ids`");
    array({{}, "saved"}, r.saved, c.saved, float_type, saved, Agree::presence, nullptr,
          r.verb == Verb::backward, Spacing::packed);
  }

  void gradients() const {
    const Name loss{{"upstream.", "upstream."}, "loss"};
    auto& upstream = r.upstream;
    option({loss}, upstream.loss.number, c.upstream.loss);
    array(loss, upstream.loss.array, c.upstream.loss.array, float_type,
          no_reduction() && upstream.loss.array.rank != 0 ? per_row() : Shape{}, Agree::values);
    terms({"upstream.rows.", "upstream.rows."}, per_row(), Agree::values, nullptr, upstream.rows,
          c.upstream.rows);
    array({loss.owner, "log_probs"}, upstream.log_probs, c.upstream.log_probs, float_type, per_id(),
          Agree::values, no_ids());

    const Owner of{"gradient.", "gradient."};
    const bool linear = r.logits.is_linear();
    const char* const no_layer = linear ? nullptr : "a linear layer";
    const Types types = or_float(r.logits.layer.hidden);
    const char* const as_hidden = "as `logits.hidden` does";
    const char* const as_weight = "as `logits.weight` does";
    const Shape logits = each_of({&Sizes::width, "as the logits do"});
    const Shape hidden{2, {{&Sizes::rows, as_hidden}, {&Sizes::features, as_hidden}}};
    const Shape weight{2, {{&Sizes::width, as_weight}, {&Sizes::features, as_weight}}};
    auto& layer = r.layer_gradient;
    destination({{"gradient", "gradient.logits"}}, r.gradient, c.gradient.values,
                Types::of(r.logits.values.type), logits, Agree::shape,
                linear ? "stored logits" : nullptr, !linear && r.verb != Verb::forward);
    destination({of, "hidden"}, layer.hidden, c.gradient.hidden, types, hidden, Agree::shape,
                no_layer, false, Spacing::separate_rows);
    destination({of, "weight"}, layer.weight, c.gradient.weight, types, weight, Agree::shape,
                no_layer, false, Spacing::separate_rows);
    destination({of, "bias"}, layer.bias, c.gradient.bias, types, like_bias(&Sizes::width),
                Agree::shape, r.logits.layer.bias ? nullptr : "`logits.bias`", false,
                Spacing::packed);
    option({{{"gradient.", ""}, "partial_hidden"}}, layer.partial_hidden,
           c.gradient.partial_hidden);
  }

  void terms(const Owner& of, const Shape& shape, Agree agree, const char* lacks, auto& given,
             const auto* in_c) const {
    const Terms<const char*> lacking{
        .cross_entropy = no_labels(), .log_prob = no_labels(), .divergence = no_divergence()};
    for_each_term(
        [&](const char* name, const char* own, auto& values) {
          array({of, name}, values, *in_c++, float_type, shape, agree,
                own != nullptr ? own : lacks);
        },
        term_names, lacking, given);
  }

  void destination(const Name& name, auto& given, const kloss_destination& in_c, Types types,
                   const Shape& shape, auto... more) const {
    array(name, given.array, in_c.array, types, shape, more...);
    option({.name = {{name.owner.path, "add_to."}, name.member}, .agree = Agree::nothing},
           given.accumulate, in_c.accumulate);
  }

  void option(const OptionField& field, auto& value, const auto& in_c) const {
    visit_(field, value, in_c);
  }
  void array(const Name& name, auto& value, const auto& in_c, Types types, const Shape& shape,
             auto... more) const {
    visit_(ArrayField{name, types, shape, more...}, value, in_c);
  }

  static constexpr const char* each_row = "one for each row of the logits";
  static Shape per_row() { return {1, {{&Sizes::rows, each_row}}}; }
  static Shape each_of(const Extent& columns) { return {2, {per_row().extent[0], columns}}; }
  static Shape per_id() { return each_of({&Sizes::ids, "as `targets.ids` does"}); }
  static Shape like_bias(std::int64_t Sizes::*width) {
    return {1, {{width, "one for each row of the weight"}}};
  }
  static Types or_float(const Input& array) { return Types::of(array.type, Type::float32); }

  // Each of these is null if the call has what it names, and otherwise serves as `lacks`.
  const char* no_labels() const { return r.targets.labels ? nullptr : "`targets.labels`"; }
  const char* no_ids() const { return r.targets.ids ? nullptr : "`targets.ids`"; }
  const char* no_divergence() const {
    return r.objective.divergence != Divergence::none ? nullptr
                                                      : "`objective.divergence, which is none`";
  }
  const char* no_reduction() const {
    return r.objective.reduction != Reduction::none ? nullptr
                                                    : "`Reduction::sum or Reduction::mean`";
  }
  const char* other_verb() const {
    return r.verb != Verb::token_loss ? nullptr : "a verb other than token_loss";
  }

  AnyRequest& r;
  const CRequest& c;
  Visit& visit_;
};

/// An option as a number, or nothing if it is absent.
template <class Value>
std::optional<double> number_of(const Value& value) {
  if constexpr (std::is_enum_v<Value>) {
    return static_cast<int>(value);
  } else {
    return value;
  }
}

/// One visitor from a function for options and one for arrays.
template <class... Each>
struct Overloaded : Each... {
  using Each::operator()...;
};
template <class... Each>
Overloaded(Each...) -> Overloaded<Each...>;

}  // namespace kloss::detail
