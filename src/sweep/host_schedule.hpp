// The host's schedule: threads take groups of whole rows, so no result depends on their number.
#pragma once

#include <algorithm>

#include "lanes/host_threads.hpp"
#include "sweep/host_rows.hpp"

namespace kloss::detail {

class HostSchedule final : public SweepSchedule {
 public:
  explicit HostSchedule(const HostSpace& space) : space_(space) {}

  std::string description() const override { return best_host_rows(Type::float32).instructions; }

  int slices(const Block& /*block*/) const override { return 1; }

  bool can_read_once(const Block& /*block*/) const override { return true; }

  std::int64_t mailbox_words(const Block& /*block*/) const override { return 0; }

  void run(const Block& block, const Pass& pass) const override {
    // Groups are handed out as threads come free, because dropped rows come in long runs.
    constexpr int groups_per_thread = 16;
    const std::int64_t group =
        std::max<std::int64_t>(1, block.rows / (host_threads(space_) * groups_per_thread));
    const auto run_rows = best_host_rows(block.student.type).run;
    const std::int64_t count = divide_up(block.rows, group);
    const auto run_group = [=](std::int64_t index) {
      run_rows(block, pass, index * group, std::min((index + 1) * group, block.rows));
    };
    if (run_on_wanted_threads(space_, count, 1, run_group)) return;
    const Kokkos::RangePolicy<HostSpace, Kokkos::Schedule<Kokkos::Dynamic>> groups(
        space_, 0, count, Kokkos::ChunkSize(1));
    Kokkos::parallel_for("kloss::host_rows", groups, run_group);
  }

 private:
  HostSpace space_;
};

}  // namespace kloss::detail
