#pragma once

#include <memory>

#include "chosen_columns.hpp"
#include "timed_communicator.hpp"
#include "world.hpp"

namespace kloss::perf {

/// Seconds, each on the rank where it is longest.
struct Sample {
  double call;
  double floor;
  double compute;
  double collective;  ///< with the wait for slower ranks
};

/// A case's data and its call. A subclass holds the logits, or what makes them.
class Workload {
 public:
  Workload(const Machine& machine, World& world, const Case& shape);
  virtual ~Workload() = default;

  /// Throws std::runtime_error unless the first and last rows' losses and gradients match the
  /// reference, and the loss is the mean of all rows'.
  void verify();
  /// Times the floor and then the call.
  Sample sample();
  std::size_t extra_bytes() const;

 protected:
  /// The standard deviation of a trained model's logits is about this.
  static constexpr float logit_spread = 3;

  /// Undoes what a call did to its inputs.
  virtual void restore() const {}
  virtual void run_floor() const = 0;
  /// The floor, as a multiple of the time of `run_floor`.
  virtual double floor_factor() const { return 1; }
  /// Adds the logits of `checked_rows_`.
  virtual void describe(reference::Problem& problem) const = 0;
  virtual void check_gradient(const reference::Result& expected) const = 0;

  /// The whole vocabulary's values, from each rank's `part`.
  std::vector<double> from_all_ranks(const Output& part) const;
  Buffer random(const std::vector<std::int64_t>& shape, std::uint64_t seed, float spread) const;

  bool has_producer() const {
    const std::string description = context_.description();
    return description.find("epilogue") != std::string::npos ||
           description.find("producer") != std::string::npos;
  }

  const Machine& machine_;
  World& world_;
  Case case_;
  std::int64_t start_ = 0;  ///< this rank's columns
  std::int64_t width_;
  std::vector<std::int64_t> checked_rows_;
  Logits logits_;
  Gradient gradient_;
  Targets targets_;
  Buffer kept_;

 private:
  ContextOptions options();
  std::vector<double> thinned(std::int64_t percent) const;
  void drop_rows();
  void add_policy_outputs();
  void call();

  std::optional<TimedCommunicator> communicator_;
  Context context_;
  Objective objective_;
  Outputs outputs_;
  Upstream upstream_;
  std::optional<ChosenColumns> chosen_;
  Buffer labels_;
  Buffer mask_;
  Buffer row_weights_;
  Buffer loss_;
  Buffer row_values_;
  Buffer entropy_;
  Buffer argmax_;
  Buffer ones_;
  Buffer saved_;
  std::int64_t kept_rows_;
  Step replay_;
};

std::unique_ptr<Workload> stored_workload(const Machine& machine, World& world, const Case& shape);
std::unique_ptr<Workload> linear_workload(const Machine& machine, World& world, const Case& shape);

}  // namespace kloss::perf
