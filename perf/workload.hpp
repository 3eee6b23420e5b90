#pragma once

#include <memory>

#include "case.hpp"
#include "kloss/reference.hpp"
#include "machine.hpp"

namespace kloss::perf {

/// Seconds.
struct Sample {
  double call;
  double floor;
};

/// A case's data and its call.
class Workload {
 public:
  Workload(const Machine& machine, const Case& shape);

  /// Throws std::runtime_error unless the first and last rows' losses and gradients match the
  /// reference.
  void verify();
  /// Times the floor and then the call, on freshly restored logits.
  Sample sample();
  std::size_t extra_bytes() const;

 private:
  void restore() const;
  void call();
  reference::Problem problem_of(std::int64_t row) const;
  double floor_in_copies() const;

  const Machine& machine_;
  Case case_;
  Context context_;
  Buffer original_;
  Buffer logits_;
  Buffer teacher_;
  Buffer gradient_;
  Buffer labels_;
  Buffer loss_;
  Buffer row_values_;
  Buffer saved_;
  Targets targets_;
  Objective objective_;
  Outputs outputs_;
};

}  // namespace kloss::perf
