#pragma once

#include "case.hpp"
#include "kloss/reference.hpp"
#include "machine.hpp"

namespace kloss::perf {

/// What a case with `top` adds to its call: ids to score, a teacher's, a sampler's, or room for a
/// top-k.
class ChosenColumns {
 public:
  ChosenColumns(const Machine& machine, const Case& shape);

  void add_to(Targets& targets, Outputs& outputs, Upstream& upstream) const;
  void describe(const std::vector<std::int64_t>& rows, reference::Problem& problem) const;
  /// Throws std::runtime_error unless the outputs of `rows` are as expected.
  void check(const std::vector<std::int64_t>& rows, const reference::Result& expected) const;

 private:
  reference::Matrix read(const Buffer& buffer, const std::vector<std::int64_t>& rows) const;

  const Machine& machine_;
  Case case_;
  Buffer ids_;
  Buffer log_probs_;
  Buffer upstream_;
};

}  // namespace kloss::perf
