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
  /// How many parts each row's statistics come in.
  int slices(const Block& block) const;
  bool can_read_once(const Block& block) const;
  /// The size of Pass::words that suffices for any pass.
  std::int64_t word_capacity(const Block& block) const;
  /// How many of those words a single read uses.
  std::int64_t mailbox_words(const Block& block) const;

  void run(const Block& block, const Pass& pass) const;

  /// The size of the portable schedule's teams on the host, which only tests change. The order of a
  /// team's joins depends on its size, so only 1 gives the same bits with any number of threads.
  int host_team_size = 1;

 private:
  const Backend& backend_;
  bool on_host_vectors_;
  /// The most slices in a row that is read once. A row's teams wait for one another, so they must
  /// all be resident. One for each multiprocessor leaves room for other streams' kernels.
  int most_slices_;
};

/// Runs a pass in Kokkos teams. Defined in team_kernels.cpp.
template <class Student>
void run_team_pass(const Backend& backend, const Block& block, const Pass& pass,
                   int host_team_size);

}  // namespace kloss::detail
