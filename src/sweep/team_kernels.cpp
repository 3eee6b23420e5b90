// Launches the team schedules' kernels. Compiled once for each KLOSS_STUDENT type, so that the
// types build side by side.
#include "sweep/portable_kernels.hpp"
#include "sweep/team_schedule.hpp"
#include "sweep/variant.hpp"

#ifdef KOKKOS_ENABLE_CUDA
#include "sweep/single_read_kernel.hpp"
#endif

namespace kloss::detail {
namespace {

template <template <class, class> class Kernel, class Student, class Space>
void launch_portable(const char* label, const Space& space, const Block& block, const Pass& pass,
                     int team_size) {
  using Choices = std::conditional_t<is_host<Space>, GeneralVariants, CommonVariants>;
  const Tiling tiling(block);
  Choices::template choose<Student>(block, [&]<class Variant>(Variant) {
    launch_teams<Kernel<Space, Variant>::teams>(label, space, block.rows * tiling.slices, team_size,
                                                Kernel<Space, Variant>{block, tiling, pass});
  });
}

template <class Student, class Space>
void launch_single_read([[maybe_unused]] const Space& space, [[maybe_unused]] const Block& block,
                        [[maybe_unused]] const Pass& pass, [[maybe_unused]] int team_size) {
#ifdef KOKKOS_ENABLE_CUDA
  if constexpr (is_cuda<Space>) {
    const Tiling tiling(block);
    TunedVariants::choose<Student>(block, [&]<class Variant>(Variant) {
      launch_teams<teams_per_multiprocessor>(
          "kloss::single_read", space, block.rows * tiling.slices, team_size,
          SingleReadKernel<Variant>{block, tiling, pass}, tiling.bytes());
    });
  }
#endif
}

}  // namespace

template <class Space, class Student>
void run_team_pass(const Space& space, const Block& block, const Pass& pass, int team_size) {
  switch (pass.kind) {
    case Pass::first_round:
    case Pass::second_round:
      return launch_portable<StatisticsKernel, Student>("kloss::statistics", space, block, pass,
                                                        team_size);
    case Pass::gradient:
      return launch_portable<GradientKernel, Student>("kloss::gradient", space, block, pass,
                                                      team_size);
    case Pass::single_read: return launch_single_read<Student>(space, block, pass, team_size);
  }
}

template void run_team_pass<HostSpace, KLOSS_STUDENT>(const HostSpace&, const Block&, const Pass&,
                                                      int);
#ifdef KLOSS_HAS_DEVICE
template void run_team_pass<DefaultSpace, KLOSS_STUDENT>(const DefaultSpace&, const Block&,
                                                         const Pass&, int);
#endif

}  // namespace kloss::detail
