// What a call does to the machine: its views, launches, allocations and waits.
#include <sys/mman.h>

#include <Kokkos_Core.hpp>
#include <set>

#include "support/compare.hpp"
#include "support/random_problem.hpp"
#include "support/refusals.hpp"
#include "support/tool_events.hpp"

namespace kloss::test {
namespace {

using Space = Kokkos::DefaultExecutionSpace;

template <class View>
auto on_host(const View& view) {
  return Kokkos::create_mirror_view_and_copy(Kokkos::HostSpace(), view);
}

TEST(Views, ConvertByThemselves) {
  Context context{Space()};
  const Kokkos::View<bfloat16**, Kokkos::LayoutRight> padded("padded", 2, 7);
  const auto logits = Kokkos::subview(padded, Kokkos::ALL, std::pair(1, 5));
  const Kokkos::View<const int*> labels = Kokkos::View<int*>("labels", 2);
  const Kokkos::View<float> loss("loss");
  const Kokkos::View<float* [saved_width], Kokkos::LayoutRight> saved("saved", 2);

  forward(context, logits, {.labels = labels}, {}, {.loss = loss}, saved);
  backward(context, logits, {.labels = labels}, {}, saved, {.loss = 4}, logits);

  EXPECT_FLOAT_EQ(on_host(loss)(), std::log(4.0F));
  const auto result = on_host(padded);
  const float expected[] = {0, -1.5, 0.5, 0.5, 0.5, 0, 0};
  for (int j = 0; j < 7; ++j) EXPECT_EQ(static_cast<float>(result(1, j)), expected[j]);
}

TEST(Views, KeepTheirTypeAndConstness) {
  EXPECT_EQ(Input(Kokkos::View<float16*>()).type, Type::float16);
  EXPECT_EQ(Input(Kokkos::View<const bool*>()).type, Type::boolean);
  EXPECT_EQ(Input(Kokkos::View<long long*>()).type, Type::int64);
  static_assert(!std::is_convertible_v<Kokkos::View<const float*>, Output>);
#ifdef KOKKOS_ENABLE_CUDA
  EXPECT_EQ(Input(Kokkos::View<Kokkos::Experimental::bhalf_t*>()).type, Type::bfloat16);
  EXPECT_EQ(Input(Kokkos::View<Kokkos::Experimental::half_t*>()).type, Type::float16);
  EXPECT_EQ(Input(Kokkos::View<float*, Kokkos::SharedSpace>()).memory, Memory::shared);
#endif
}

TEST(Views, AreRefusedIfColumnMajor) {
  Context context{Space()};
  const Kokkos::View<float**, Kokkos::LayoutStride> logits("logits",
                                                           Kokkos::LayoutStride(3, 1, 4, 3));
  expect_refusal("Kokkos::LayoutRight", [&] { forward(context, logits, {}, {}, {}); });
}

TEST(WarmCalls, NeitherAllocateNorWait) {
  for (int seed = 0; seed < 12; ++seed) {
    Random random(seed);
    const Problem problem = random.problem(seed < 6 ? 300 : 2, seed < 6 ? 9 : 40000, seed % 2 == 1);
    const Layout layout = random.layout();
    for (const Place& place : places()) {
      Context context = make_context(place);
      const StoredProblem stored(place.memory, problem, layout);
      const ToolEvents cold = record_events([&] { stored.call(context); });
      const ToolEvents warm = record_events([&] { stored.call(context); });
      EXPECT_GT(cold.peak_bytes, 0U) << place.name;
      EXPECT_EQ(warm.peak_bytes, 0U) << place.name;
      EXPECT_EQ(warm.fences, std::vector<std::string>{}) << place.name;
      EXPECT_GE(warm.kernels.size(), 3U) << place.name;
      for (const std::string& label : warm.kernels)
        EXPECT_TRUE(label.starts_with("kloss::")) << label;
    }
  }
}

TEST(WarmCalls, ReadTheLogitsInOneKernelForAnyMixOfTerms) {
  Random random(1);
  const Problem problem{.logits = random.matrix(8, 128256),
                        .labels = random.labels(8, 128256),
                        .teacher = random.matrix(8, 128256),
                        .weights = {1, 1, 1, 1, 1, 1},
                        .label_smoothing = 0.1,
                        .divergence = reference::Divergence::jsd};
  for (const Place& place : places()) {
    if (place.schedule == Schedule::portable) continue;
    Context context = make_context(place);
    const StoredProblem stored(place.memory, problem, {.type = Type::bfloat16});
    const ToolEvents events = record_events([&] { stored.call(context); });
    const char* sweep = place.memory == Memory::host ? "kloss::host_rows" : "kloss::single_read";
    EXPECT_EQ(events.kernels, (std::vector<std::string>{"kloss::prepare", sweep, "kloss::finish"}));
    // A few floats for each row and each of up to 16 slices.
    EXPECT_LT(context.allocated_bytes(), 8 * 17 * 16 * sizeof(float) + 2048);
  }
}

TEST(Launches, AreKokkossOwnExceptInASingleReadOfStoredLogits) {
  std::set<std::string> by_kokkos;
  for (int seed = 0; seed < 60; ++seed) {
    Random random(seed);
    const bool produced = seed % 3 == 1;
    auto [problem, layout] =
        seed % 3 == 0 ? std::pair{random.problem(20, 300, seed % 2 == 0), random.layout()}
                      : random.linear_case(produced, 20, 300, {1.0});
    if (seed % 4 == 0) random.add_chosen(problem, layout);
    for (const Place& place : produced ? producer_places() : places()) {
      SCOPED_TRACE(testing::Message() << "seed " << seed << "; " << place.name);
      Context context = make_context(place);
      const StoredProblem stored(place.memory, rounded(problem, layout), layout);
      const ToolEvents events = record_events([&] { stored.call(context); });
      const bool reads_once = std::ranges::count(events.kernels, "kloss::single_read") > 0;
      if (!reads_once) {
        EXPECT_EQ(events.chained, std::vector<std::string>{});
        by_kokkos.insert(events.kernels.begin(), events.kernels.end());
      } else if (problem.linear || problem.teacher_linear) {
        for (const std::string& label : events.chained) EXPECT_EQ(label, "kloss::single_read");
      } else if (!events.chained.empty()) {
        EXPECT_EQ(events.chained, events.kernels);
      }
    }
  }
  for (const std::string name : {"prepare", "statistics", "merge", "gradient", "finish", "copy",
                                 "references", "factors", "sort_ids", "chosen_terms"})
    EXPECT_TRUE(by_kokkos.contains("kloss::" + name)) << name;
}

TEST(Profiling, ShowsEachVerbAsARegionEvenIfItThrows) {
  for (const Place& place : places()) {
    Context context = make_context(place);
    const StoredProblem fused(place.memory, {Matrix(2, 3)});
    const StoredProblem split(place.memory, {Matrix(2, 3)}, {.path = Path::forward_then_backward});
    const ToolEvents events = record_events([&] {
      fused.call(context);
      split.call(context);
      expect_refusal("gradient is missing", [&] { rescale(context, {}, 2); });
    });
    EXPECT_EQ(events.regions,
              (std::vector<std::string>{"kloss::forward_backward", "", "kloss::forward", "",
                                        "kloss::backward", "", "kloss::rescale", ""}));
  }
}

TEST(Offsets, PassFourBillionElementsOnTheHost) {
  constexpr std::int64_t pitch = std::int64_t{1} << 32;
  constexpr std::int64_t width = 50257;
  constexpr std::size_t bytes = (pitch + width) * sizeof(float);
  // Only the pages that are touched take memory.
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  auto* const values = static_cast<float*>(memory);
  const Output logits(values, Type::float32, Memory::host, 2, {2, width}, {pitch, 1});
  for (const Place& place : {places()[0], places()[1]}) {
    std::fill_n(values, width, 0.0F);
    std::fill_n(values + pitch, width, 1.0F);
    Context context = make_context(place);
    const GuardedArray labels(Memory::host, Type::int32, {2}, {0, 1});
    const GuardedArray loss(Memory::host, Type::float32, {2});
    const GuardedArray log_sum_exp(Memory::host, Type::float32, {2});
    forward_backward(context, logits, {.labels = labels.array()}, {.reduction = Reduction::none},
                     {.loss = loss.array(), .rows = {.log_sum_exp = log_sum_exp.array()}}, logits);
    EXPECT_NEAR(log_sum_exp.read().at(1), 11.824905, 2e-6);
    for (const double value : loss.read()) EXPECT_NEAR(value, 10.824905, 2e-6);
    EXPECT_FLOAT_EQ(values[0], 1.0F / width - 1);
    EXPECT_FLOAT_EQ(values[pitch + 1], 1.0F / width - 1);
    EXPECT_FLOAT_EQ(values[pitch + width - 1], 1.0F / width);
  }
  munmap(memory, bytes);
}

}  // namespace
}  // namespace kloss::test
