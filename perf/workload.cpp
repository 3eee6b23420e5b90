#include "workload.hpp"

#include <numeric>

#include "expectation.hpp"

namespace kloss::perf {

Workload::Workload(const Machine& machine, World& world, const Case& shape)
    : machine_(machine),
      world_(world),
      case_(shape),
      width_(shape.vocab),
      checked_rows_{0},
      context_(machine.context(options())),
      objective_(shape.objective()),
      loss_(machine.allocate(Type::float32, {})),
      row_values_(machine.allocate(Type::float32, {shape.rows})),
      kept_rows_(shape.rows) {
  if (shape.rows > 1) checked_rows_.push_back(shape.rows - 1);
  if (shape.has_labels()) {
    labels_ = machine.allocate(Type::int64, {shape.rows});
    machine.randomise(labels_, 0, static_cast<float>(shape.vocab));
    targets_.labels = labels_.array;
  }
  if (shape.dropped > 0) drop_rows();
  if (shape.idle > 0) {
    row_weights_ = machine.allocate(Type::float32, {shape.rows});
    machine.write(row_weights_.array, thinned(shape.idle));
    targets_.row_weights = row_weights_.array;
  }
  // Without the fused producer, skipping must wait for the device.
  if (shape.dropped > 0 || shape.idle > 0) targets_.skip_dropped_rows = true;
  if (shape.top > 0) {
    chosen_.emplace(machine, shape).add_to(targets_, outputs_, upstream_);
  } else if (shape.loss == "ce_among" || shape.loss == "score" || shape.loss == "top_k") {
    throw std::invalid_argument("--loss=" + shape.loss + " needs --top");
  }
  const std::int64_t chosen = targets_.among ? shape.top + 1 : targets_.ids ? shape.top : 0;
  if (shape.is_split())
    saved_ = machine.allocate(Type::float32, {shape.rows, saved_width + chosen});
  outputs_.loss = loss_.array;
  if (shape.verb == "policy") add_policy_outputs();
  if (shape.loss == "ce_z_smooth") outputs_.rows.log_sum_exp = row_values_.array;
}

ContextOptions Workload::options() {
  ContextOptions options;
  if (case_.schedule == "portable") options.schedule = Schedule::portable;
  if (case_.budget > 0) options.workspace_budget = case_.budget << 20;
  Communicator* const transport = world_.communicator(case_.transport);
  if (transport == nullptr) return options;
  // As trainers split it: equal shards that keep the rows aligned, and a shorter last one.
  const std::int64_t share = ((case_.vocab - 1) / transport->size() / 8 + 1) * 8;
  start_ = std::min(case_.vocab, share * transport->rank());
  width_ = std::min(share, case_.vocab - start_);
  options.shard = Shard{&communicator_.emplace(*transport, machine_), start_, width_};
  return options;
}

void Workload::add_policy_outputs() {
  if (case_.loss != "ce") throw std::invalid_argument("--verb=policy needs --loss=ce");
  entropy_ = machine_.allocate(Type::float32, {case_.rows});
  argmax_ = machine_.allocate(Type::int64, {case_.rows});
  ones_ = machine_.allocate(Type::float32, {case_.rows});
  machine_.write(ones_.array, std::vector<double>(case_.rows, 1));
  outputs_.rows = {.cross_entropy = row_values_.array, .entropy = entropy_.array};
  outputs_.argmax = argmax_.array;
}

/// As prompts are: 0 for the first rows of each sequence of 100, and 1 for the others.
std::vector<double> Workload::thinned(std::int64_t percent) const {
  std::vector<double> values(case_.rows);
  for (std::int64_t row = 0; row < case_.rows; ++row) values[row] = row % 100 < percent ? 0 : 1;
  for (const std::int64_t row : checked_rows_) values[row] = 1;
  return values;
}

void Workload::drop_rows() {
  const std::vector<double> kept = thinned(case_.dropped);
  kept_rows_ = static_cast<std::int64_t>(std::reduce(kept.begin(), kept.end()));
  mask_ = machine_.allocate(Type::int64, {case_.rows});
  machine_.write(mask_.array, kept);
  targets_.mask = mask_.array;
}

Buffer Workload::random(const std::vector<std::int64_t>& shape, std::uint64_t seed,
                        float spread) const {
  Buffer buffer = machine_.allocate(case_.element(), shape);
  machine_.randomise(buffer, seed, spread);
  return buffer;
}

std::vector<double> Workload::from_all_ranks(const Output& part) const {
  std::vector<double> own = machine_.read(part);
  if (!communicator_ || communicator_->size() == 1) return own;
  std::vector<double> whole(case_.vocab);
  std::copy(own.begin(), own.end(), whole.begin() + start_);
  return world_.sum(whole);
}

void Workload::call() {
  if (case_.verb == "policy") {
    // Each row's loss is its cross-entropy, so the function has no kernel of its own to queue.
    const auto losses = [&](const RowRange& rows) {
      const std::int64_t count = rows.second - rows.first;
      return TokenLosses{row_values_.part(rows.first, count),
                         {.cross_entropy = ones_.part(rows.first, count)}};
    };
    return token_loss(context_, logits_, targets_, objective_, outputs_, gradient_, losses);
  }
  if (case_.verb.starts_with("fused")) {
    return forward_backward(context_, logits_, targets_, objective_, outputs_, gradient_,
                            upstream_);
  }
  forward(context_, logits_, targets_, objective_, outputs_, saved_.array);
  if (case_.is_split())
    backward(context_, logits_, targets_, objective_, saved_.array, upstream_, gradient_);
}

void Workload::verify() {
  Objective per_row = objective_;
  per_row.reduction = Reduction::none;
  restore();
  forward(context_, logits_, targets_, per_row, {.loss = row_values_.array});
  const std::vector<double> losses = machine_.read(row_values_.array);
  call();
  const double mean = std::reduce(losses.begin(), losses.end()) / static_cast<double>(kept_rows_);
  const reference::Value expected_mean{mean, 1e-5 * std::abs(mean)};
  expect("the mean", &expected_mean, machine_.read(loss_.array));

  reference::Problem problem = problem_with(objective_);
  problem.divisor = static_cast<double>(kept_rows_);
  if (labels_.array) problem.labels.emplace();
  std::vector<double> checked_losses;
  for (const std::int64_t row : checked_rows_) {
    checked_losses.push_back(losses[row]);
    if (labels_.array)
      problem.labels->push_back(static_cast<std::int64_t>(machine_.read(labels_.part(row, 1))[0]));
  }
  describe(problem);
  if (chosen_) chosen_->describe(checked_rows_, problem);
  const reference::Result expected = reference::evaluate(problem);
  expect("a row's loss", expected.row_loss.data(), checked_losses);
  if (chosen_) chosen_->check(checked_rows_, expected);
  if (case_.verb != "forward") check_gradient(expected);
  if (case_.launch == "graph") replay_ = machine_.record([&] { call(); });
}

Sample Workload::sample() {
  world_.sum({0});  // so that the ranks start together
  restore();        // also keeps a device busy while the rest is queued
  machine_.mark();
  run_floor();
  machine_.mark();
  if (communicator_) communicator_->timing = true;
  replay_ ? replay_() : call();
  machine_.mark();

  // After the floor, computation and collectives take turns.
  const std::vector<double> laps = machine_.laps();
  double parts[2] = {};
  for (std::size_t i = 1; i < laps.size(); ++i) parts[(i - 1) % 2] += laps[i];
  const std::vector<double> slowest =
      world_.largest({parts[0] + parts[1], laps[0] * floor_factor(), parts[0], parts[1]});
  return {slowest[0], slowest[1], slowest[2], slowest[3]};
}

std::size_t Workload::extra_bytes() const {
  return context_.allocated_bytes() + (saved_.array ? saved_.bytes() : 0) +
         (kept_.array ? kept_.bytes() : 0);
}

}  // namespace kloss::perf
