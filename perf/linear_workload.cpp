// A linear source, against its bare GEMMs.
//
// The reference cannot multiply matrices of this size. So the checked rows hold nothing but feature
// 0, which all other rows lack: their logits, and that feature's gradients, then depend on one
// column of the weight alone.
#include <cmath>

#include "expectation.hpp"
#include "workload.hpp"

namespace kloss::perf {
namespace {

struct Layer {
  Buffer hidden;
  Buffer weight;
  Buffer bias{};
};

class LinearWorkload final : public Workload {
 public:
  LinearWorkload(const Machine& machine, World& world, const Case& shape)
      : Workload(machine, world, shape),
        student_(random_layer(1, shape.hidden)),
        result_{machine.allocate(shape.element(), {shape.rows, shape.hidden}),
                machine.allocate(shape.element(), {width_, shape.hidden})} {
    if (shape.loss.ends_with("bias")) {
      student_.bias = random({width_}, 5 + 4 * start_, 1);
      result_.bias = machine.allocate(shape.element(), {width_});
    }
    const std::int64_t teacher_features =
        shape.teacher_hidden > 0 ? shape.teacher_hidden : shape.hidden;
    Linear student = linear(student_);
    if (shape.verb == "keep") {
      const bool halves =
          has_producer() && shape.type == "bf16" && !shape.has_teacher() && shape.hidden % 8 == 0;
      const std::int64_t rows = shape.kept > 0 ? shape.kept : shape.rows;
      kept_ = machine.allocate(halves ? Type::bfloat16 : Type::float32,
                               {rows, (width_ + 63) / 64 * 64});
      student.kept = kept_.part(0, rows, 0, (width_ + 7) / 8 * 8);
    }
    logits_ = student;
    gradient_ = LinearGradient{result_.hidden.array, is_frozen() ? Output() : result_.weight.array,
                               result_.bias.array};
    if (shape.has_teacher()) {
      teacher_ = random_layer(3, teacher_features);
      targets_.teacher = linear(teacher_);
    }

    // The floor gets the BLAS at its best: a padded vocabulary, and on the host float32.
    const Type type = machine.memory() == Memory::host ? Type::float32 : shape.element();
    const std::int64_t padded = (width_ + 63) / 64 * 64;
    const auto bare_layer = [&](std::int64_t features) {
      Layer layer{machine.allocate(type, {shape.rows, features}),
                  machine.allocate(type, {padded, features})};
      machine.randomise(layer.hidden, 1, 1);
      machine.randomise(layer.weight, 2, weight_spread(features));
      return layer;
    };
    bare_ = bare_layer(shape.hidden);
    bare_result_ = bare_layer(shape.hidden);
    if (shape.has_teacher()) bare_teacher_ = bare_layer(teacher_features);
    bare_logits_ = machine.allocate(type, {shape.rows, padded});
  }

 private:
  bool is_frozen() const { return case_.head == "frozen"; }
  bool has_tf32() const { return case_.type == "tf32"; }

  static float weight_spread(std::int64_t features) {
    return logit_spread / std::sqrt(static_cast<float>(features));
  }

  /// A power of two, so that the products are exact, which gives the logits their usual spread.
  static double checked_feature(std::size_t index, std::int64_t features) {
    return std::exp2(std::round(std::log2(features) / 2)) * (index == 0 ? 1 : -0.5);
  }

  Layer random_layer(std::uint64_t seed, std::int64_t features) const {
    Layer layer{random({case_.rows, features}, seed, 1),
                random({width_, features}, seed + 1 + 4 * start_, weight_spread(features))};
    machine_.write(layer.hidden.part(0, case_.rows), std::vector<double>(case_.rows));
    for (std::size_t i = 0; i < checked_rows_.size(); ++i) {
      std::vector<double> row(features);
      row[0] = checked_feature(i, features);
      machine_.write(layer.hidden.part(checked_rows_[i], 1, 0, features), row);
    }
    // The checked logits are multiples of 1/64, which TF32 and float16 distances hold exactly.
    const double step = 1 / (32 * checked_feature(0, features));
    std::vector<double> checked = machine_.read(layer.weight.part(0, width_));
    for (double& value : checked) value = std::round(value / step) * step;
    machine_.write(layer.weight.part(0, width_), checked);
    return layer;
  }

  Linear linear(const Layer& layer) const {
    return {layer.hidden.array, layer.weight.array, layer.bias.array, case_.logits == "rounded",
            has_tf32()};
  }

  void run_floor() const override {
    if (width_ == 0) return;
    if (case_.has_teacher())
      machine_.multiply("NT", bare_teacher_.hidden, bare_teacher_.weight, bare_logits_, has_tf32());
    machine_.multiply("NT", bare_.hidden, bare_.weight, bare_logits_, has_tf32());
    if (case_.verb == "forward") return;
    machine_.multiply("NN", bare_logits_, bare_.weight, bare_result_.hidden, has_tf32());
    if (is_frozen()) return;
    machine_.multiply("TN", bare_logits_, bare_.hidden, bare_result_.weight, has_tf32());
  }

  reference::Linear first_feature(const Layer& layer) const {
    const reference::Format format = format_of(case_.element());
    reference::Linear part{
        {checked_rows_.size(), 1},
        {static_cast<std::size_t>(case_.vocab), 1},
        {},
        case_.logits == "rounded",
        has_tf32() && case_.logits != "rounded" ? reference::Format::bfloat16 : format,
        format};
    for (std::size_t i = 0; i < checked_rows_.size(); ++i)
      part.hidden(i, 0) = checked_feature(i, layer.hidden.array.extent[1]);
    part.weight.values = from_all_ranks(layer.weight.part(0, width_));
    if (layer.bias.array) part.bias = from_all_ranks(layer.bias.array);
    return part;
  }

  void describe(reference::Problem& problem) const override {
    problem.linear = first_feature(student_);
    if (case_.has_teacher()) problem.teacher_linear = first_feature(teacher_);
  }

  void check_gradient(const reference::Result& expected) const override {
    if (!is_frozen()) {
      expect("the weight's gradient", expected.weight_gradient.values.data(),
             from_all_ranks(result_.weight.part(0, width_)), case_.element());
    }
    for (std::size_t i = 0; i < checked_rows_.size(); ++i) {
      expect("the hidden gradient", &expected.hidden_gradient(i, 0),
             machine_.read(result_.hidden.part(checked_rows_[i], 1)), case_.element());
    }
  }

  Layer student_;
  Layer teacher_;
  Layer result_;
  Layer bare_;
  Layer bare_teacher_;
  Layer bare_result_;
  Buffer bare_logits_;
};

}  // namespace

std::unique_ptr<Workload> linear_workload(const Machine& machine, World& world, const Case& shape) {
  return std::make_unique<LinearWorkload>(machine, world, shape);
}

}  // namespace kloss::perf
