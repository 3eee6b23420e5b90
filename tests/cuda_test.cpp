// Streams, graphs, and sizes that only a GPU holds. Built when Kokkos has CUDA.
#include <cuda.h>

#include <Kokkos_Core.hpp>
#include <deque>

#include "support/compare.hpp"
#include "support/cuda_graph.hpp"
#include "support/inside.hpp"
#include "support/random_problem.hpp"
#include "support/refusals.hpp"
#include "support/tool_events.hpp"

namespace kloss::test {
namespace {

using Labels = std::vector<std::int64_t>;

class Cuda : public testing::TestWithParam<Schedule> {
 protected:
  Stream stream;
  Context context{stream.space(), {.schedule = GetParam()}};
};

TEST_P(Cuda, AGraphReadsItsLabelsWhenReplayed) {
  const StoredProblem stored(Memory::device, {Matrix(2, 2), Labels{0, 0}});
  stored.call(context);
  const Graph graph(stream, [&] { stored.call(context); });
  graph.replay();
  EXPECT_EQ(stored.observe().gradient, (std::vector{-0.25, 0.25, -0.25, 0.25}));

  const std::int64_t labels[] = {0, -100};
  auto* target = static_cast<char*>(const_cast<void*>(stored.targets.labels.data));
  const auto set_labels = [&](const std::int64_t* values) {
    upload(Memory::device, target, reinterpret_cast<const char*>(values), sizeof labels);
  };
  set_labels(labels);
  graph.replay();
  set_labels(Labels{0, 0}.data());
  EXPECT_EQ(stored.observe().gradient, (std::vector{-0.5, 0.5, 0.0, 0.0}));
}

TEST_P(Cuda, AGraphOutlivesTheGrowthOfItsContext) {
  for (int seed = 0; seed < 6; ++seed) {
    Random random(seed);
    const Problem problem = random.problem(5, 50257, seed % 2 == 1);
    Layout layout = random.layout();
    layout.write = Write::separate;
    const StoredProblem warm(Memory::device, problem, layout);
    warm.call(context);
    const StoredProblem stored(Memory::device, problem, layout);
    const Graph graph(stream, [&] { stored.call(context); });
    EXPECT_TRUE(stored.outputs_untouched());

    const StoredProblem larger(Memory::device, random.problem(1000 << seed, 3, false));
    larger.call(context);
    graph.replay();
    graph.replay();
    EXPECT_TRUE(stored.observe() == warm.observe()) << "seed " << seed;
  }
}

TEST_P(Cuda, GraphsOfOneContextAndItsOwnCallsMayRunAtOnce) {
  std::deque<StoredProblem> problems;
  std::vector<Observed> alone;
  for (const int kept : {64, 16, 4}) {
    Random random(kept);
    Problem problem{random.matrix(64, 100000), random.labels(64, 100000)};
    std::fill(problem.labels->begin() + kept, problem.labels->end(), -100);
    problems.emplace_back(Memory::device, problem, Layout{.path = Path::forward_only})
        .call(context);
    alone.push_back(problems.back().observe());
  }
  const Graph first(stream, [&] { problems[0].call(context); });
  const Graph second(stream, [&] { problems[1].call(context); });
  const Stream others[2];
  for (int round = 0; round < 5; ++round) {
    for (int replay = 0; replay < 20; ++replay) {
      first.launch_on(others[0]);
      second.launch_on(others[1]);
      problems[2].call(context);
    }
    for (int i = 0; i < 3; ++i) EXPECT_TRUE(problems[i].observe() == alone[i]) << i;
  }
}

TEST_P(Cuda, AGraphReplaysALinearCall) {
  for (int seed = 0; seed < 12; ++seed) {
    Random random(seed);
    const Problem problem = random.linear_problem(100, 20000);
    Layout layout = random.linear_layout();
    layout.write = Write::separate;
    layout.skip_dropped_rows = false;
    Context small(stream.space(), {.schedule = GetParam(), .workspace_budget = 5 << 20});
    const StoredProblem warm(Memory::device, problem, layout);
    warm.call(small);
    StoredProblem stored(Memory::device, problem, layout);
    const Graph graph(stream, [&] { stored.call(small); });
    EXPECT_TRUE(stored.outputs_untouched());
    graph.replay();
    EXPECT_TRUE(stored.observe() == warm.observe()) << "seed " << seed;

    // Hopper counts a bfloat16 layer's rows without a wait, and some calls have none to skip.
    if (layout.type == Type::bfloat16 || !problem.labels) continue;
    stored.targets.skip_dropped_rows = true;
    stored.call(small);
    const Graph waiting(stream,
                        [&] { expect_refusal("cannot be captured", [&] { stored.call(small); }); });
  }
}

TEST_P(Cuda, AGraphSkipsTheRowsOfEachReplay) {
  Random random(2);
  Problem problem{.labels = random.labels(900, 500), .linear = random.layer(900, 500, 16)};
  problem.row_weights.assign(900, 1);
  const Layout layout{.type = Type::bfloat16};
  Context own(stream.space(), {.schedule = GetParam()});
  const StoredProblem stored(Memory::device, rounded(problem, layout), layout);
  stored.call(own);
  const Graph graph(stream, [&] { stored.call(own); });
  const auto write = [](const Input& array, const auto& values) {
    upload(Memory::device, static_cast<char*>(const_cast<void*>(array.data)),
           reinterpret_cast<const char*>(values.data()), values.size() * sizeof values[0]);
  };
  for (const double share : {0.7, 1.0, 0.0}) {
    Problem thinned = problem;
    std::vector<float> weights(900);
    for (std::size_t row = 0; row < 900; ++row) {
      if (random.chance(share)) thinned.labels->at(row) = -100;
      thinned.row_weights[row] = weights[row] = random.pick({0.0F, 1.0F});
    }
    write(stored.targets.labels, *thinned.labels);
    write(stored.targets.row_weights, weights);
    graph.replay();
    write(stored.targets.labels, *problem.labels);
    write(stored.targets.row_weights, std::vector<float>(900, 1));
    thinned = rounded(thinned, layout);
    expect_results(thinned, reference::evaluate(thinned), stored.observe(), layout);
  }
}

TEST_P(Cuda, AGraphDecidesAtEachReplayWhetherToMakeABlockAgain) {
  Random random(1);
  const Layout layout{.type = Type::bfloat16};
  Problem usual{.labels = Labels(300, 1), .linear = random.layer(300, 1000, 64)};
  usual.linear->bias.resize(1000);
  Problem hard = usual;
  hard.linear->bias[0] = 300;
  const StoredProblem stored(Memory::device, usual, layout);
  stored.call(context);
  const Graph graph(stream, [&] { stored.call(context); });
  auto* const bias =
      static_cast<char*>(const_cast<void*>(std::get<Linear>(stored.logits).bias.data));
  const auto set_bias = [&](double value) {
    const bfloat16 rounded_value(static_cast<float>(value));
    upload(Memory::device, bias, reinterpret_cast<const char*>(&rounded_value),
           sizeof rounded_value);
  };
  for (const Problem* problem : {&hard, &usual, &hard}) {
    set_bias(problem->linear->bias[0]);
    graph.replay();
    set_bias(0);
    expect_results(*problem, reference::evaluate(rounded(*problem, layout)), stored.observe(),
                   layout);
  }
  EXPECT_EQ(recomputed_blocks(context), has_fused_producer(context) ? 2 : 0);
}

// 1 + 2^-12 is 1 in TF32.
TEST_P(Cuda, Float32IsRoundedToTf32OnlyIfAllowed) {
  Problem problem{.labels = Labels(256, 0),
                  .linear = reference::Linear{Matrix(256, 256, 1 + 0x1p-12), Matrix(256, 256, 1)}};
  for (const bool allowed : {false, true}) {
    StoredProblem stored(Memory::device, problem);
    std::get<Linear>(stored.logits).allow_tf32 = allowed;
    stored.call(context);
    EXPECT_NEAR(stored.observe().rows[reference::log_sum_exp].at(0),
                std::log(256) + (allowed ? 256 : 256.0625), 1e-3);
  }
}

TEST_P(Cuda, ACaptureOfANewShapeIsRefused) {
  const StoredProblem stored(Memory::device, {Matrix(2, 2), Labels{0, 0}});
  const Graph graph(stream, [&] {
    expect_refusal("Make the same call once before capturing", [&] { stored.call(context); });
  });
}

TEST_P(Cuda, OffsetsPassTwoBillionElements) {
  constexpr int rows = 42732;
  constexpr int width = 50257;
  const Kokkos::View<bfloat16**, Kokkos::LayoutRight> logits("logits", rows, width);
  const GuardedArray labels(Memory::device, Type::int32, {rows},
                            std::vector<double>(rows, width - 1));
  const GuardedArray loss(Memory::device, Type::float32, {rows});
  forward_backward(context, logits, {.labels = labels.array()}, {.reduction = Reduction::none},
                   {.loss = loss.array()}, logits);
  expect_close("loss", std::vector<reference::Value>(rows, {10.824905, 2e-6}), loss.read());

  std::vector<bfloat16> last(width);
  download(Memory::device, reinterpret_cast<char*>(last.data()),
           reinterpret_cast<const char*>(logits.data() + std::int64_t{rows - 1} * width),
           2 * width);
  EXPECT_EQ(last[0].bits, bfloat16(1.0F / width).bits);
  EXPECT_EQ(static_cast<float>(last[width - 1]), -1);
}

// Thousands of teams that wait for siblings, from two kernels at once.
TEST_P(Cuda, TwoStreamsShareTheDevice) {
  Random random(1);
  const Problem problem{.logits = random.matrix(96, 100000),
                        .teacher = random.matrix(96, 100000),
                        .divergence = reference::Divergence::jsd};
  const Stream other_stream;
  Context other(other_stream.space(), {.schedule = GetParam()});
  const StoredProblem first(Memory::device, problem);
  const StoredProblem second(Memory::device, problem);
  for (int repeat = 0; repeat < 10; ++repeat) {
    first.call(context);
    second.call(other);
  }
  const Observed observed = first.observe();
  EXPECT_TRUE(observed == second.observe());
  const reference::Result expected = reference::evaluate(rounded(problem, {}));
  expect_close("loss", {expected.loss}, observed.loss);
  expect_close("gradient", expected.gradient.values, observed.gradient);
}

/// Holds most of each multiprocessor's shared memory, for a tenth of a second or so.
__global__ void hog() {
  for (const long long start = clock64(); clock64() - start < 200'000'000;) {
  }
}

// The row's teams cannot all be resident until the other kernel ends.
TEST_P(Cuda, TeamsThatWaitSurviveABusyDevice) {
  Random random(1);
  const Problem problem{random.matrix(3, 1'000'000), random.labels(3, 1'000'000)};
  const StoredProblem alone(Memory::device, problem);
  alone.call(context);
  const Observed expected = alone.observe();
  const Stream other;
  const cudaDeviceProp& device = other.space().cuda_device_prop();
  const int bytes = static_cast<int>(device.sharedMemPerBlockOptin);
  ASSERT_EQ(cudaFuncSetAttribute(hog, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
            cudaSuccess);
  for (const int spared : {0, 1, 8}) {
    const StoredProblem stored(Memory::device, problem);
    hog<<<device.multiProcessorCount - spared, 128, bytes, other.space().cuda_stream()>>>();
    ASSERT_EQ(cudaGetLastError(), cudaSuccess);
    stored.call(context);
    EXPECT_TRUE(stored.observe() == expected);
  }
}

// A capture that has gone wrong takes no more kernels.
TEST_P(Cuda, AFailedLaunchThrows) {
  const StoredProblem stored(Memory::device, {Matrix(2, 2), Labels{0, 0}});
  stored.call(context);
  const cudaStream_t native = stream.space().cuda_stream();
  ASSERT_EQ(cudaStreamBeginCapture(native, cudaStreamCaptureModeRelaxed), cudaSuccess);
  EXPECT_NE(cudaStreamSynchronize(native), cudaSuccess);
  cudaGetLastError();
  try {
    stored.call(context);
    ADD_FAILURE() << "nothing was thrown";
  } catch (const std::runtime_error& error) {
    EXPECT_NE(std::string(error.what()).find("the launch of kloss::prepare failed"),
              std::string::npos)
        << error.what();
  }
  cudaGraph_t graph = nullptr;
  EXPECT_NE(cudaStreamEndCapture(native, &graph), cudaSuccess);

  // That error is the caller's: it neither fails the next call, nor is lost.
  const StoredProblem next(Memory::device, {Matrix(2, 2), Labels{0, 0}});
  const cudaError_t pending = cudaPeekAtLastError();
  next.call(context);
  EXPECT_EQ(cudaGetLastError(), pending);
  EXPECT_EQ(next.observe().gradient, (std::vector{-0.25, 0.25, -0.25, 0.25}));
}

#if CUDART_VERSION >= 12050
// The row has a few more slices than the partition has multiprocessors. Each of those holds several
// teams, so this cannot hang even if the library overlooks the partition.
TEST(CudaPartition, TakesThePortableScheduleForARowThatMightNotFit) {
  CUdevice device = Kokkos::Cuda().cuda_device();
  CUdevResource whole{};
  CUdevResource part{};
  unsigned groups = 1;
  CUdevResourceDesc description{};
  CUgreenCtx green{};
  CUstream native{};
  ASSERT_EQ(cuDeviceGetDevResource(device, &whole, CU_DEV_RESOURCE_TYPE_SM), CUDA_SUCCESS);
  ASSERT_EQ(cuDevSmResourceSplitByCount(&part, &groups, &whole, nullptr, 0, 16), CUDA_SUCCESS);
  ASSERT_EQ(cuDevResourceGenerateDesc(&description, &part, 1), CUDA_SUCCESS);
  ASSERT_EQ(cuGreenCtxCreate(&green, description, device, CU_GREEN_CTX_DEFAULT_STREAM),
            CUDA_SUCCESS);
  ASSERT_EQ(cuGreenCtxStreamCreate(&native, green, CU_STREAM_NON_BLOCKING, 0), CUDA_SUCCESS);
  CUcontext primary{};
  ASSERT_EQ(cuCtxGetCurrent(&primary), CUDA_SUCCESS);
  {
    Context context{Kokkos::Cuda(native)};
    for (const std::size_t slices : {part.sm.smCount, part.sm.smCount + 1}) {
      Random random(1);
      const std::size_t width = slices * single_read_width(context);
      const Problem problem = rounded({random.matrix(3, width), random.labels(3, width)}, {});
      const StoredProblem stored(Memory::device, problem);
      const ToolEvents events = record_events([&] { stored.call(context); });
      context.check();
      EXPECT_EQ(events.kernels.at(1),
                slices > part.sm.smCount ? "kloss::statistics" : "kloss::single_read");
      expect_results(problem, reference::evaluate(problem), stored.observe(), {});
    }

    // A call leaves the caller's context current, and cannot use that context's default stream.
    Context on_default_stream{Kokkos::Cuda(cudaStreamLegacy)};
    const StoredProblem stored(Memory::device, {Matrix(2, 2), Labels{0, 0}});
    CUcontext given{};
    CUcontext found{};
    ASSERT_EQ(cuCtxFromGreenCtx(&given, green), CUDA_SUCCESS);
    ASSERT_EQ(cuCtxSetCurrent(given), CUDA_SUCCESS);
    stored.call(context);
    expect_refusal("Make a stream in it", [&] { stored.call(on_default_stream); });
    ASSERT_EQ(cuCtxGetCurrent(&found), CUDA_SUCCESS);
    EXPECT_EQ(found, given);
    context.check();
  }
  EXPECT_EQ(cuCtxSetCurrent(primary), CUDA_SUCCESS);
  EXPECT_EQ(cuStreamDestroy(native), CUDA_SUCCESS);
  EXPECT_EQ(cuGreenCtxDestroy(green), CUDA_SUCCESS);
}
#endif

INSTANTIATE_TEST_SUITE_P(All, Cuda, testing::Values(Schedule::automatic, Schedule::portable),
                         [](const auto& each) {
                           return each.index == 0 ? "Automatic" : "Portable";
                         });

}  // namespace
}  // namespace kloss::test
