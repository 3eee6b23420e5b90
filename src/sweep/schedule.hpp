#pragma once

#include <string>

#include "backend/backend.hpp"
#include "kloss/context.hpp"
#include "sweep/pass.hpp"

namespace kloss::detail {

/// Chooses the kernels that sweep a block: those of host/, of cuda/ or of portable/.
class SweepKernels {
 public:
  SweepKernels(const Backend& backend, Schedule schedule);

  const Backend& backend() const { return backend_; }
  std::string description() const;

  /// False for the host's vector kernels.
  bool run_in_teams() const { return !on_host_vectors_; }
  /// How many parts each row's statistics come in: from a round, and at most from any pass.
  int slices(const Block& block) const;
  int finest_slices(const Block& block) const;
  bool can_read_once(const Block& block) const;
  /// The size of Pass::words that suffices for any pass.
  std::int64_t word_capacity(const Block& block) const;
  /// How many of those words a single read uses.
  std::int64_t mailbox_words(const Block& block) const;

  void run(const Block& block, Pass pass) const;

  /// The size of the portable schedule's teams on the host, which only tests change. The order of a
  /// team's joins depends on its size, so only 1 gives the same bits with any number of threads.
  int host_team_size = 1;

 private:
  const SingleReadPlan& plan_for(const Block& block) const {
    return plans_[block.spec.has_teacher() ? 1 : 0];
  }

  const Backend& backend_;
  bool on_host_vectors_;
  /// Without and with a teacher. They are all 0 if there is no single read in teams.
  SingleReadPlan plans_[2];
};

/// Runs a pass in Kokkos teams. Defined in team_kernels.cpp.
template <class Student>
void run_team_pass(const Backend& backend, const Block& block, const Pass& pass,
                   int host_team_size);

}  // namespace kloss::detail
