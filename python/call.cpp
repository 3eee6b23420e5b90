#include "call.hpp"

#include <cmath>

#include "api/objective_check.hpp"

namespace kloss::python {
namespace {

namespace nb = nanobind;

class Reader {
 public:
  Reader(Memory memory, const nb::dict& arrays, nb::handle settings)
      : memory_(memory), arrays_(arrays), settings_(settings) {}

  Output array(const std::string& name) const {
    const nb::handle description = PyDict_GetItemString(arrays_.ptr(), name.c_str());
    return description.is_valid() ? array_of(description, memory_) : Output();
  }

  Destination destination(const std::string& name) const {
    const Output values = array("gradient." + name);
    return flag("accumulate") ? add_to(values) : values;
  }

  template <class Array>
  Terms<Array> terms(const std::string& prefix) const {
    Terms<Array> result;
    detail::for_each_term([&](Array& term, const char* name) { term = array(prefix + name); },
                          result, detail::term_names);
    return result;
  }

  float real(const std::string& name) const {
    return static_cast<float>(nb::cast<double>(settings_.attr(name.c_str())));
  }
  std::int64_t integer(const std::string& name) const {
    return nb::cast<std::int64_t>(settings_.attr(name.c_str()));
  }
  bool flag(const std::string& name) const { return integer(name) != 0; }

  /// `prefix` is empty, or "teacher_".
  Transform transform(const std::string& prefix) const {
    const float softcap = real(prefix + "softcap");
    return {real(prefix + "scale"), softcap == INFINITY ? std::nullopt : std::optional(softcap),
            real(prefix + "temperature")};
  }

  Linear linear(const std::string& prefix) const {
    return {array(prefix + "hidden"), array(prefix + "weight"), array(prefix + "bias"),
            flag(prefix + "round_logits")};
  }

  Teacher teacher() const {
    if (array("teacher_hidden")) return linear("teacher_");
    const Input values = array("teacher");
    return flag("probabilities") ? Teacher(Probabilities{values}) : Teacher(values);
  }

  Objective objective() const {
    Objective result{.label_weight = real("label_weight"),
                     .label_smoothing = real("label_smoothing"),
                     .z_weight = real("z_weight"),
                     .log_sum_exp_weight = real("log_sum_exp_weight"),
                     .log_prob_weight = real("log_prob_weight"),
                     .entropy_weight = real("entropy_weight"),
                     .divergence = static_cast<Divergence>(integer("divergence")),
                     .divergence_weight = real("divergence_weight"),
                     .beta = real("beta"),
                     .divergence_temperature = real("divergence_temperature"),
                     .transform = transform(""),
                     .teacher_transform = transform("teacher_"),
                     .reduction = static_cast<Reduction>(integer("reduction")),
                     .divisor = array("divisor")};
    if (flag("has_vocab_size")) result.vocab_size = integer("vocab_size");
    if (flag("has_divisor")) result.divisor = nb::cast<double>(settings_.attr("divisor"));
    return result;
  }

 private:
  Memory memory_;
  const nb::dict& arrays_;
  nb::handle settings_;
};

}  // namespace

Output array_of(nb::handle description, Memory memory) {
  const auto items = nb::cast<nb::tuple>(description);
  const auto item = [&](std::size_t index) { return nb::cast<std::int64_t>(items[index]); };
  return {PyLong_AsVoidPtr(items[0].ptr()), static_cast<Type>(item(1)), memory,
          static_cast<int>(item(2)),        {item(3), item(4)},         {item(5), item(6)}};
}

Call::Call(std::string verb, bool on_device, const nb::dict& arrays, nb::handle settings)
    : verb_(std::move(verb)) {
  const Reader read(on_device ? Memory::device : Memory::host, arrays, settings);
  if (const Input stored = read.array("logits")) {
    logits_ = stored;
    gradient_ = read.destination("logits");
  } else {
    logits_ = read.linear("");
    gradient_ = LinearGradient{read.destination("hidden"), read.destination("weight"),
                               read.destination("bias"), read.flag("partial_hidden")};
  }
  targets_ = {read.array("labels"),
              read.teacher(),
              read.array("mask"),
              read.array("row_weights"),
              read.array("class_weights"),
              read.integer("ignore_index"),
              read.flag("skip_dropped_rows")};
  objective_ = read.objective();
  outputs_ = {read.array("loss"), read.terms<Output>("rows."), read.terms<Output>("reduced."),
              read.array("argmax"), read.array("count")};
  saved_ = read.array("saved");
  upstream_ = {read.array("upstream.loss"), read.terms<Input>("upstream.rows.")};
}

void Call::run(Context& context) const {
  if (verb_ == "forward") {
    forward(context, logits_, targets_, objective_, outputs_, saved_);
  } else if (verb_ == "backward") {
    backward(context, logits_, targets_, objective_, saved_, upstream_, gradient_);
  } else {
    forward_backward(context, logits_, targets_, objective_, outputs_, gradient_, upstream_);
  }
}

}  // namespace kloss::python
