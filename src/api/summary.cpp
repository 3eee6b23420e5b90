#include "api/summary.hpp"

#include <iomanip>
#include <sstream>

#include "api/objective_check.hpp"

namespace kloss::detail {
namespace {

class Summary {
 public:
  std::string text() const { return text_.str(); }

  template <class Value>
  void fact(std::string_view name, const Value& value) {
    text_ << name << " is " << std::setprecision(9) << value << '\n';
  }

  template <class Value>
  void fact(std::string_view name, const std::optional<Value>& value) {
    value ? fact(name, *value) : fact(name, "absent");
  }

  void presence(std::string_view name, const Input& array) {
    fact(name, array ? "given" : "absent");
  }

  void type(std::string_view name, const Input& array) {
    fact(name, array ? std::optional(array.type) : std::nullopt);
  }

  void factor(std::string_view name, const Factor& given) {
    given.array ? fact(name, "an array") : fact(name, given.number);
  }

  template <class Array>
  void terms(const std::string& owner, const Terms<Array>& given) {
    for_each_term([&](const char* name, const Array& array) { presence(owner + name, array); },
                  term_names, given);
  }

  void transform(const std::string& name, const Transform& given) {
    fact(name + ".scale", given.scale);
    fact(name + ".softcap", given.softcap);
    fact(name + ".temperature", given.temperature);
  }

  void source(const std::string& name, const Input& stored) {
    type(name, stored);
    fact("the row count of " + name, stored.extent[0]);
  }

  void source(const std::string& name, const Probabilities& given) {
    source(name + ".values", given.values);
  }

  void source(const std::string& name, const Linear& given) {
    source(name + ".hidden", given.hidden);
    fact("the column count of " + name + ".hidden", given.hidden.extent[1]);
    presence(name + ".bias", given.bias);
    fact(name + ".round_logits", given.round_logits);
  }

  void destination(const std::string& name, const Destination& given) { type(name, given.array); }

  void destination(const std::string& name, const LinearGradient& given) {
    destination(name + ".hidden", given.hidden);
    destination(name + ".weight", given.weight);
    destination(name + ".bias", given.bias);
    fact(name + ".partial_hidden", given.partial_hidden);
  }

  void objective(const Objective& given) {
    fact("objective.label_weight", given.label_weight);
    fact("objective.label_smoothing", given.label_smoothing);
    fact("objective.z_weight", given.z_weight);
    fact("objective.log_sum_exp_weight", given.log_sum_exp_weight);
    fact("objective.log_prob_weight", given.log_prob_weight);
    fact("objective.entropy_weight", given.entropy_weight);
    fact("objective.divergence", static_cast<int>(given.divergence));
    fact("objective.divergence_weight", given.divergence_weight);
    fact("objective.beta", given.beta);
    fact("objective.divergence_temperature", given.divergence_temperature);
    transform("objective.transform", given.transform);
    transform("objective.teacher_transform", given.teacher_transform);
    fact("objective.vocab_size", given.vocab_size);
    fact("objective.reduction", static_cast<int>(given.reduction));
    factor("objective.divisor", given.divisor);
  }

  void targets(const Targets& given) {
    presence("targets.labels", given.labels);
    std::visit([&](const auto& teacher) { source("targets.teacher", teacher); }, given.teacher);
    presence("targets.mask", given.mask);
    presence("targets.row_weights", given.row_weights);
    presence("targets.class_weights", given.class_weights);
    fact("targets.ignore_index", given.ignore_index);
    fact("targets.skip_dropped_rows", given.skip_dropped_rows);
  }

 private:
  std::ostringstream text_;
};

}  // namespace

std::string summarise(const Request& request) {
  Summary summary;
  summary.fact("the call", request.verb);
  std::visit([&](const auto& logits) { summary.source("logits", logits); }, request.logits);
  summary.targets(request.targets);
  summary.objective(request.objective);
  if (const Outputs* outputs = request.outputs) {
    summary.terms("outputs.rows.", outputs->rows);
    summary.terms("outputs.reduced.", outputs->reduced);
    summary.presence("outputs.argmax", outputs->argmax);
  }
  if (request.save != nullptr) summary.presence("saved", *request.save);
  if (request.gradient != nullptr) {
    summary.factor("upstream.loss", request.upstream->loss);
    summary.terms("upstream.rows.", request.upstream->rows);
    std::visit([&](const auto& gradient) { summary.destination("gradient", gradient); },
               *request.gradient);
  }
  return summary.text();
}

}  // namespace kloss::detail
