// The portable schedule, and on CUDA the single-read one: Kokkos teams over slices of rows.
#pragma once

#include <algorithm>

#include "lanes/team.hpp"
#include "sweep/schedule.hpp"
#include "sweep/tiling.hpp"

namespace kloss::detail {

/// Defined in team_kernels.hpp, and compiled in one file for each type.
template <class Space, class Student>
void run_team_pass(const Space& space, const Block& block, const Pass& pass);

template <class Space>
class TeamSchedule final : public SweepSchedule {
 public:
  TeamSchedule(const Space& space, [[maybe_unused]] bool portable) : space_(space) {
#ifdef KOKKOS_ENABLE_CUDA
    // A row's teams wait for one another, so they must fit on the device together: one for each
    // multiprocessor leaves room for other streams. And each sibling needs a thread to fetch it.
    if constexpr (is_cuda<Space>) {
      if (!portable) {
        most_siblings_ = std::min(space.cuda_device_prop().multiProcessorCount, most_team_size);
      }
    }
#endif
  }

  std::string description() const override {
    return most_siblings_ > 0 ? "single-read schedule" : "portable schedule";
  }

  int slices(const Block& block) const override { return Tiling(block).slices; }

  bool can_read_once(const Block& block) const override { return slices(block) <= most_siblings_; }

  std::int64_t mailbox_words(const Block& block) const override {
    return slices(block) > 1 ? word_capacity(block) : 0;
  }

  void run(const Block& block, const Pass& pass) const override {
    with_storage(block.student.type,
                 [&](auto type) { run_team_pass<Space, decltype(type)>(space_, block, pass); });
  }

 private:
  Space space_;
  int most_siblings_ = 0;
};

}  // namespace kloss::detail
