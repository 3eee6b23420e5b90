// Launches the portable and the single-read kernels. It is compiled once for each KLOSS_STUDENT
// type, so that the types build in parallel.
#include "backend/launch.hpp"
#include "sweep/portable/kernels.hpp"
#include "sweep/schedule.hpp"
#include "sweep/variant.hpp"

#ifdef KOKKOS_ENABLE_CUDA
#include "sweep/cuda/single_read.hpp"
#endif

namespace kloss::detail {
namespace {

/// Calls `use` with the block's variant: one of `ForLogits`, or for distances of `ForDistances`.
template <class Student, class ForLogits, class ForDistances, class Use>
void choose_variant(const Block& block, Use use) {
  if constexpr (std::is_same_v<Student, float16>) {
    if (block.student_origins.values != nullptr)
      return ForDistances::template choose<Student>(block, use);
  }
  ForLogits::template choose<Student>(block, use);
}

template <template <class, class> class Kernel, class Student, class Space>
void launch_portable(const Space& space, const Block& block, const Pass& pass, int host_team_size) {
  using Choices = std::conditional_t<is_host<Space>, GeneralVariants, CommonVariants>;
  const Slicing slicing(block);
  choose_variant<Student, Choices, GeneralDistanceVariants>(block, [&]<class Variant>(Variant) {
    using Chosen = Kernel<Space, Variant>;
    const int team_size = is_host<Space> ? host_team_size : Chosen::team_size(slicing);
    launch_teams<Chosen::teams_per_multiprocessor>(Chosen::label, space,
                                                   {block.rows * slicing.slices, team_size},
                                                   Chosen{block, slicing, pass});
  });
}

#ifdef KOKKOS_ENABLE_CUDA
/// chain.hpp launches the single read on every GPU. To compile each variant for Kokkos's launch too
/// would double the build's longest step.
template <class Job>
void launch_single_read(const Kokkos::Cuda& space, const Job& job, bool overlaps) {
  if constexpr (can_launch_directly) {
    launch_directly<Job::teams_per_multiprocessor>(space, job, overlaps);
  } else {
    launch_teams<Job::teams_per_multiprocessor>(Job::label, space, job.teams(), job);
  }
}
#endif

}  // namespace

template <class Student>
void run_team_pass(const Backend& backend, const Block& block, const Pass& pass,
                   int host_team_size) {
#ifdef KOKKOS_ENABLE_CUDA
  if (pass.kind == Pass::single_read) {
    const auto& space = std::any_cast<const Kokkos::Cuda&>(backend.space());
    return choose_variant<Student, SingleReadVariants,
                          SingleReadDistanceVariants>(block, [&]<class Variant>(Variant) {
      launch_single_read(space, SingleReadJob<Variant>{block, pass}, backend.can_overlap_launches);
    });
  }
#endif
  with_space(backend, [&](const auto& space) {
    if (pass.kind == Pass::gradient)
      return launch_portable<GradientKernel, Student>(space, block, pass, host_team_size);
    launch_portable<StatisticsKernel, Student>(space, block, pass, host_team_size);
  });
}

template void run_team_pass<KLOSS_STUDENT>(const Backend&, const Block&, const Pass&, int);

}  // namespace kloss::detail
