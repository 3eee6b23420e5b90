#include "workload.hpp"

#include "expectation.hpp"

namespace kloss::perf {
namespace {

/// The standard deviation of a trained model's logits is about this.
constexpr float logit_spread = 3;

}  // namespace

Workload::Workload(const Machine& machine, const Case& shape)
    : machine_(machine),
      case_(shape),
      context_(machine.context(
          {.schedule = shape.schedule == "portable" ? Schedule::portable : Schedule::automatic})),
      objective_(shape.objective()) {
  const auto matrix = [&] { return machine.allocate(shape.element(), {shape.rows, shape.vocab}); };
  original_ = matrix();
  machine.randomise(original_, 1, logit_spread);
  logits_ = matrix();
  gradient_ = shape.verb == "fused_out" || shape.verb == "split" ? matrix() : logits_;
  if (objective_.divergence != Divergence::none) {
    teacher_ = matrix();
    machine.randomise(teacher_, 2, logit_spread);
    targets_.teacher = teacher_.array;
  }
  if (shape.has_labels()) {
    labels_ = machine.allocate(Type::int64, {shape.rows});
    machine.randomise(labels_, 3, static_cast<float>(shape.vocab));
    targets_.labels = labels_.array;
  }
  if (shape.verb == "split") saved_ = machine.allocate(Type::float32, {shape.rows, saved_width});
  loss_ = machine.allocate(Type::float32, {});
  row_values_ = machine.allocate(Type::float32, {shape.rows});
  outputs_.loss = loss_.array;
  if (shape.loss == "ce_z_smooth") outputs_.rows.log_sum_exp = row_values_.array;
}

void Workload::restore() const { machine_.copy(logits_, original_); }

void Workload::call() {
  if (case_.verb.starts_with("fused")) {
    return forward_backward(context_, logits_.array, targets_, objective_, outputs_,
                            gradient_.array);
  }
  forward(context_, logits_.array, targets_, objective_, outputs_, saved_.array);
  if (case_.verb == "forward") return;
  backward(context_, logits_.array, targets_, objective_, saved_.array, {}, gradient_.array);
}

reference::Problem Workload::problem_of(std::int64_t row) const {
  reference::Problem problem = problem_with(objective_);
  problem.divisor = static_cast<double>(case_.rows);
  problem.logits = {machine_.read(original_, row * case_.vocab, case_.vocab)};
  if (teacher_.array) problem.teacher = {machine_.read(teacher_, row * case_.vocab, case_.vocab)};
  if (labels_.array) {
    problem.labels = std::vector{static_cast<std::int64_t>(machine_.read(labels_, row, 1)[0])};
  }
  return problem;
}

void Workload::verify() {
  Objective per_row = objective_;
  per_row.reduction = Reduction::none;
  restore();
  forward(context_, logits_.array, targets_, per_row, {.loss = row_values_.array});
  const std::vector<double> losses = machine_.read(row_values_, 0, case_.rows);
  call();

  double mean = 0;
  for (const double loss : losses) mean += loss / static_cast<double>(case_.rows);
  const reference::Value expected_mean{mean, 1e-5 * std::abs(mean)};
  expect("the mean", &expected_mean, machine_.read(loss_, 0, 1));
  for (const std::int64_t row : {std::int64_t{0}, case_.rows - 1}) {
    const reference::Result expected = reference::evaluate(problem_of(row));
    expect("a row's loss", expected.row_loss.data(), {losses[row]});
    if (case_.verb == "forward") continue;
    expect("the gradient", expected.gradient.values.data(),
           machine_.read(gradient_, row * case_.vocab, case_.vocab), case_.element());
  }
}

/// A copy is one read and one write.
double Workload::floor_in_copies() const {
  const int reads = (teacher_.array ? 2 : 1) * (case_.verb == "split" ? 2 : 1);
  return (reads + (case_.verb == "forward" ? 0 : 1)) / 2.0;
}

Sample Workload::sample() {
  // The first copy only keeps a device busy while the rest is queued.
  const Step copy = [&] { restore(); };
  const std::vector<double> seconds = machine_.time({copy, copy, [&] { call(); }});
  return {seconds[2], seconds[1] * floor_in_copies()};
}

std::size_t Workload::extra_bytes() const {
  return context_.allocated_bytes() + (saved_.array ? saved_.bytes() : 0);
}

}  // namespace kloss::perf
