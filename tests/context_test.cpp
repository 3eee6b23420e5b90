// A context's life: many shapes, errors, threads and the limits of memory.
#include <thread>

#include "support/compare.hpp"
#include "support/random_problem.hpp"
#include "support/refusals.hpp"

namespace kloss::test {
namespace {

struct Case {
  Problem problem;
  Layout layout;
};

Case random_case(int seed) {
  Random random(seed);
  const std::size_t rows = random.pick({0, 1, 7, 150});
  const std::size_t width = 1 + random.below(rows > 100 ? 100 : 30000);
  if (seed % 3 == 0) return {random.linear_problem(rows, width), random.linear_layout()};
  return {random.problem(rows, width, seed % 2 == 0), random.layout()};
}

TEST(Context, ServesAnyShapeAfterAnyOtherAndAfterAnError) {
  for (const Place& place : places()) {
    Context context = make_context(place);
    const StoredProblem bad(place.memory, {Matrix(2, 3), std::vector<std::int64_t>{0, 3}});
    for (int seed = 0; seed < 24; ++seed) {
      const auto [problem, layout] = random_case(seed);
      const StoredProblem stored(place.memory, problem, layout);
      stored.call(context);
      context.check();
      EXPECT_TRUE(stored.observe() == run(place, problem, layout))
          << place.name << ", seed " << seed;
      if (seed % 2 == 0) continue;
      expect_refusal("holds 3 in row 1", [&] {
        bad.call(context);
        context.check();
      });
    }
  }
}

TEST(Context, AndAnotherServeTwoThreads) {
  for (const Place& place : places()) {
    // Kokkos 3 launches teams only from the thread that started it.
    if (place.memory == Memory::host && place.schedule == Schedule::portable) continue;
    std::vector<Case> cases;
    std::vector<StoredProblem> stored;
    for (int seed = 0; seed < 24; ++seed) {
      cases.push_back(random_case(seed));
      cases.back().problem = rounded(cases.back().problem, cases.back().layout);
      stored.emplace_back(place.memory, cases.back().problem, cases.back().layout);
    }
    const auto work = [&](std::size_t first) {
      Context context = make_context(place);
      for (std::size_t i = first; i < stored.size(); i += 2) stored[i].call(context);
      context.check();
    };
    std::thread other(work, 1);
    work(0);
    other.join();
    for (std::size_t i = 0; i < cases.size(); ++i) {
      const auto& [problem, layout] = cases[i];
      expect_results(problem, reference::evaluate(problem), stored[i].observe(), layout);
    }
  }
}

/// A layer that claims these sizes. Its memory is never reached.
Linear vast_layer(const GuardedArray& element, std::int64_t rows, std::int64_t width) {
  Input hidden = element.array();
  Input weight = element.array();
  hidden.extent[0] = rows;
  weight.extent[0] = width;
  return {hidden, weight};
}

TEST(Context, ReportsAFailedAllocationAndGoesOn) {
  for (const Place& place : places()) {
    Context context = make_context(place);
    // Even the least workspace for this weight gradient is larger than any address space.
    const auto claimed = [&](std::uintptr_t address) {
      return Output(reinterpret_cast<void*>(address),  // NOLINT(performance-no-int-to-ptr)
                    Type::bfloat16, place.memory, 2, {1 << 30, 1 << 28}, {1 << 28, 1});
    };
    try {
      forward_backward(context, Linear{claimed(256), claimed(256)}, {}, {}, {},
                       LinearGradient{.weight = claimed(std::uintptr_t{1} << 60)});
      ADD_FAILURE() << "nothing was thrown";
    } catch (const std::runtime_error& error) {
      EXPECT_NE(std::string(error.what()).find("bytes for kloss::workspace"), std::string::npos)
          << error.what();
    }
    EXPECT_EQ(context.allocated_bytes(), 0U);
    const auto [problem, layout] = random_case(1);
    const StoredProblem stored(place.memory, problem, layout);
    stored.call(context);
    EXPECT_TRUE(stored.observe() == run(place, problem, layout));
  }
}

TEST(Context, PlansCallsAtTheLimitsAndRefusesThosePast) {
  constexpr std::int64_t most = 1 << 30;
  for (const Place& place : places()) {
    const GuardedArray element(place.memory, Type::float32, {1, 1}, {0});
    const auto bytes = [&](std::int64_t rows, std::int64_t width, ContextOptions options = {}) {
      Context context = make_context(place, options);
      return context.workspace_bytes(
          [&] { forward(context, vast_layer(element, rows, width), {}, {}, {}); });
    };
    EXPECT_LE(bytes(1, most), std::size_t{1100} << 20);
    EXPECT_LE(bytes(most, most), std::size_t{256} * most);
    EXPECT_LE(bytes(most, most, {.workspace_budget = SIZE_MAX}), std::size_t{1} << 46);
    expect_refusal("1073741825 rows", [&] { bytes(most + 1, 1); });
    expect_refusal("1073741825 columns", [&] { bytes(1, most + 1); });
  }
}

// older_processors_test.sh runs this too, and says what to expect.
TEST(HostKernels, FitTheProcessor) {
  const char* const expected = std::getenv("KLOSS_EXPECTED_INSTRUCTIONS");
  const std::string_view emulated = expected == nullptr ? "" : expected;
  if (!emulated.empty()) {
    const std::string description = make_context(places()[0]).description();
    EXPECT_NE(description.find(emulated), std::string::npos) << description;
  }
  for (int seed = 0; seed < 150 && !HasFailure(); ++seed) {
    Random random(seed);
    const Problem problem = random.problem(2, 1 + random.below(400), seed % 2 == 1);
    Layout layout = random.layout();
    // qemu's F16C flushes the subnormals that it stores, which a processor's does not.
    if (emulated == "AVX2" && layout.type == Type::float16) layout.path = Path::forward_only;
    expect_matches_reference(problem, {layout}, {places()[0]});
  }
}

TEST(Context, RefusesUseAfterAMove) {
  Context context = make_context(places()[0]);
  const Context other = std::move(context);
  expect_refusal("has been moved from", [&] { context.check(); });  // NOLINT(*-use-after-move)
}

TEST(Context, LetsThreadsTakeTurns) {
  const Place& place = places().front();
  Context context = make_context(place);
  std::vector<std::thread> threads;
  for (const std::size_t rows : {300, 7}) {
    threads.emplace_back([&, rows] {
      Random random(rows);
      const Problem problem = rounded({random.matrix(rows, 500), random.labels(rows, 500)}, {});
      const reference::Value loss = reference::evaluate(problem).loss;
      const StoredProblem stored(place.memory, problem);
      for (int call = 0; call < 30; ++call) {
        stored.call(context);
        expect_close("loss", {loss}, stored.observe().loss);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace
}  // namespace kloss::test
