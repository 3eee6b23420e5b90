// The portable schedule, and on CUDA the single-read one: Kokkos teams over slices of rows.
#pragma once

#include "lanes/launch.hpp"
#include "sweep/schedule.hpp"
#include "sweep/tiling.hpp"

#ifdef KOKKOS_ENABLE_CUDA
#include "lanes/cuda_partition.hpp"
#endif

namespace kloss::detail {

/// Defined in team_kernels.cpp.
template <class Space, class Student>
void run_team_pass(const Space& space, const Block& block, const Pass& pass, int team_size);

template <class Space>
class TeamSchedule final : public SweepSchedule {
 public:
  TeamSchedule(const Space& space, [[maybe_unused]] bool portable) : space_(space) {
#ifdef KOKKOS_ENABLE_CUDA
    // A row's teams wait for one another, so they must fit on the stream's part of the device
    // together: one for each multiprocessor leaves room for other streams.
    if constexpr (is_cuda<Space>) {
      if (!portable) most_siblings_ = usable_multiprocessors(space);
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

  void set_host_team_size(int threads) override { host_team_size_ = threads; }

  void run(const Block& block, const Pass& pass) const override {
    const Tiling tiling(block);
    const bool reduces = pass.kind == Pass::first_round || pass.kind == Pass::second_round;
    const int team_size = is_host<Space> ? host_team_size_
                          : reduces      ? tiling.reducing_team_size()
                                         : tiling.team_size();
    with_storage(block.student.type,
                 [&]<class T>(T) { run_team_pass<Space, T>(space_, block, pass, team_size); });
  }

 private:
  Space space_;
  int host_team_size_ = 1;
  int most_siblings_ = 0;
};

}  // namespace kloss::detail
