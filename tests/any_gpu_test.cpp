// What kloss plans for GPUs that the tests do not run on, and for a machine without one.
#include "backend/bare_host.hpp"
#include "backend/gpu_code.hpp"
#include "rows/slicing.hpp"
#include "support/compare.hpp"
#include "support/random_problem.hpp"
#include "sweep/single_read_plan.hpp"

namespace kloss::test {
namespace {

using detail::GpuLimits;
using detail::SingleReadPlan;

constexpr int kib = 1024;
constexpr std::int64_t mib = 1 << 20;

constexpr GpuLimits h100{132, 228 * kib, kib, 50 * mib, 3.35e12};
constexpr GpuLimits a100{108, 164 * kib, kib, 40 * mib, 2.04e12};
constexpr GpuLimits rtx_4090{128, 100 * kib, kib, 72 * mib, 1.01e12};
constexpr GpuLimits t4{40, 64 * kib, 0, 4 * mib, 0.32e12};

int slices_of(const GpuLimits& gpu, int width) {
  const int columns = detail::most_slice_columns(2, SingleReadPlan::of(gpu, false).slice_bytes);
  return (width + columns - 1) / columns;
}

TEST(SingleReadPlan, FitsSixTeamsOnEachGpu) {
  for (const auto& [gpu, slice] : {std::pair{h100, 35}, {a100, 24}, {rtx_4090, 13}, {t4, 8}}) {
    const SingleReadPlan plan = SingleReadPlan::of(gpu, false);
    EXPECT_EQ(plan.slice_bytes, slice * kib);
    EXPECT_LT(6 * (plan.slice_bytes + gpu.reserved_shared_bytes), gpu.shared_bytes);
    EXPECT_EQ(plan.most_slices, gpu.multiprocessors);
    EXPECT_GT(plan.bytes_ahead, plan.slice_bytes);
    EXPECT_LT(plan.bytes_ahead, gpu.cache_bytes / 4);
  }
}

TEST(SingleReadPlan, AddsATeamForAFasterMemoryUnlessThereIsATeacher) {
  GpuLimits h200 = h100;
  h200.bytes_per_second = 4.8e12;
  EXPECT_EQ(SingleReadPlan::of(h200, false).slice_bytes, 29 * kib);
  EXPECT_EQ(SingleReadPlan::of(h200, true).slice_bytes, 35 * kib);
  EXPECT_GT(SingleReadPlan::of(h200, true).bytes_ahead, SingleReadPlan::of(h100, true).bytes_ahead);
}

TEST(SingleReadPlan, LeavesOnlyTheWidestRowsOfASmallGpuToThePortableSchedule) {
  for (const GpuLimits& gpu : {h100, a100, rtx_4090})
    EXPECT_LE(slices_of(gpu, 262144), gpu.multiprocessors);
  EXPECT_LE(slices_of(t4, 151936), t4.multiprocessors);
  EXPECT_GT(slices_of(t4, 262144), t4.multiprocessors);
}

TEST(GpuCode, IsTheNearestMachineCodeOrElsePtx) {
  const auto code = [](int gpu, const std::string& built) {
    const auto found = detail::code_for(gpu, built);
    return found ? found->description() : "none";
  };
  const std::string all = "sm_80 sm_89 sm_90 sm_100 sm_120";
  for (const auto& [gpu, expected] : {std::pair{75, "none"},
                                      {86, "sm_80"},
                                      {89, "sm_89"},
                                      {103, "sm_100"},
                                      {110, "PTX of sm_90, compiled just in time"},
                                      {121, "sm_120"}})
    EXPECT_EQ(code(gpu, all), expected);
  EXPECT_EQ(code(90, "sm_89"), "PTX of sm_80, compiled just in time");
}

// A linear layer's bits depend on the BLAS, which Kokkos Kernels may call in another way.
TEST(BareHost, MatchesTheReferenceAndKokkos) {
  Context context{detail::BareHost{}};
  for (int seed = 0; seed < 40; ++seed) {
    Random random(seed);
    const std::size_t rows = random.pick({1, 7, 150});
    const std::size_t width = 1 + random.below(700);
    const bool is_linear = seed % 2 == 0;
    const Problem drawn =
        is_linear ? random.linear_problem(rows, width) : random.problem(rows, width, seed % 4 == 1);
    const Layout layout = is_linear ? random.linear_layout() : random.layout();
    const Problem problem = rounded(drawn, layout);
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const StoredProblem stored(Memory::host, problem, layout);
    stored.call(context);
    expect_results(problem, reference::evaluate(problem), stored.observe(), layout);
    EXPECT_TRUE(is_linear || stored.observe() == run(places()[0], problem, layout));
  }
}

}  // namespace
}  // namespace kloss::test
