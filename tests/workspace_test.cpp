// The memory and the work of calls with a linear source.
#include <algorithm>

#include "support/budget.hpp"
#include "support/compare.hpp"
#include "support/inside.hpp"
#include "support/random_problem.hpp"
#include "support/refusals.hpp"
#include "support/tool_events.hpp"

namespace kloss::test {
namespace {

Problem head_problem(std::size_t rows, std::size_t vocab_size = 4000) {
  Random random(1);
  return {.labels = random.labels(rows, vocab_size), .linear = random.layer(rows, vocab_size, 8)};
}

std::ptrdiff_t sweeps(const ToolEvents& events) {
  return std::count_if(events.kernels.begin(), events.kernels.end(), [](const std::string& label) {
    return label == "kloss::host_rows" || label == "kloss::single_read" ||
           label == "kloss::gradient";
  });
}

TEST(Workspace, IsWhatTheQuerySaysAndWithinTheBudgetAtAnyRowCount) {
  constexpr std::size_t budget = 1 << 20;
  for (const std::size_t rows : {200, 2000}) {
    for (const Place& place : places()) {
      for (const Path path : {Path::fused, Path::forward_then_backward}) {
        Context context = make_context(place, {.workspace_budget = budget});
        const StoredProblem stored(place.memory, head_problem(rows),
                                   {.type = Type::bfloat16, .path = path});
        // Kokkos keeps scratch of its own for the host's teams, which the first call grows.
        Context other = make_context(place, {.workspace_budget = budget});
        const StoredProblem first(place.memory, head_problem(rows),
                                  {.type = Type::bfloat16, .path = path});
        first.call(other);
        other.check();

        const std::size_t asked = context.workspace_bytes([&] { stored.call(context); });
        EXPECT_TRUE(stored.outputs_untouched());
        EXPECT_EQ(context.allocated_bytes(), 0U);

        const ToolEvents cold = record_events([&] { stored.call(context); });
        EXPECT_EQ(context.allocated_bytes(), asked);
        EXPECT_LE(asked, budget);
        // Kokkos reports its own header with each allocation.
        EXPECT_NEAR(cold.peak_bytes, asked, 256);
        const ToolEvents warm = record_events([&] { stored.call(context); });
        EXPECT_EQ(warm.peak_bytes, 0U);
        EXPECT_EQ(warm.fences, std::vector<std::string>{});
      }
    }
  }
}

TEST(Workspace, ThatIsTooSmallIsRefusedWithTheLeastThatWorks) {
  for (const Place& place : places()) {
    for (const Problem& problem : {head_problem(50, 90), Problem{Matrix(50, 90)}}) {
      const StoredProblem stored(place.memory, problem);
      const std::size_t least = least_budget(place, stored);
      Context tight = make_context(place, {.workspace_budget = least - 1});
      expect_refusal("the workspace budget is " + std::to_string(least - 1) +
                         " bytes; this call needs at least " + std::to_string(least),
                     [&] { stored.call(tight); });
      EXPECT_TRUE(stored.outputs_untouched());
      EXPECT_EQ(bytes_within(least, place, stored), least);
    }
  }
}

TEST(Workspace, CanBeTheCallersAtAnyAlignment) {
  const Problem problem = head_problem(40, 300);
  for (const Place& place : places()) {
    const Observed expected = run(place, problem);
    Context context = make_context(place);
    const StoredProblem stored(place.memory, problem);
    const std::size_t bytes = context.workspace_bytes([&] { stored.call(context); });
    const GuardedArray memory(place.memory, Type::boolean, {bytes}, {}, {.offset = 1});
    context.use_workspace(memory.array().data, bytes - 1);
    expect_refusal("and use_workspace gave " + std::to_string(bytes - 1),
                   [&] { stored.call(context); });
    EXPECT_TRUE(stored.outputs_untouched());

    context.use_workspace(memory.array().data, bytes);
    EXPECT_EQ(record_events([&] { stored.call(context); }).peak_bytes, 0U);
    memory.read();
    EXPECT_TRUE(stored.observe() == expected);

    context.use_workspace(nullptr, 0);
    stored.call(context);
    EXPECT_EQ(context.allocated_bytes(), bytes);
  }
}

TEST(Workspace, QueriesCheckTheirCallsAndLeaveTheContextWorking) {
  Context context = make_context(places()[0]);
  StoredProblem stored(Memory::host, head_problem(2, 3));
  stored.objective.label_smoothing = 2;
  expect_refusal("label_smoothing",
                 [&] { context.workspace_bytes([&] { stored.call(context); }); });
  stored.objective.label_smoothing = 0;
  stored.call(context);
  EXPECT_FALSE(stored.outputs_untouched());
}

TEST(Blocks, AreWholeRowsWhileTheBudgetAllows) {
  const Place& place = places()[0];
  const StoredProblem stored(place.memory, head_problem(1000));
  const auto count = [&](double share) {
    Context context = make_context(place, {.workspace_budget = budget_for(share, place, stored)});
    return sweeps(record_events([&] { stored.call(context); }));
  };
  EXPECT_EQ(count(1), 1);
  EXPECT_EQ(count(0.6), 2);
  EXPECT_EQ(count(0.36), 3);
}

/// Plans a call on a head of 4096 x 128256, with no memory behind its arrays. Returns its MiB.
std::size_t plan_large_head(Context& context, Memory memory, Type type, std::int64_t rows,
                            bool has_teacher) {
  std::uintptr_t address = 0;
  const auto array = [&](Type element, int rank, std::int64_t length) {
    address += std::uintptr_t{1} << 40;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a query reads no array
    return Output(reinterpret_cast<void*>(address), element, memory, rank,
                  {length, rank == 2 ? 4096 : 1}, {rank == 2 ? 4096 : 1, rank == 2 ? 1 : 0});
  };
  const auto layer = [&] { return Linear{array(type, 2, rows), array(type, 2, 128256)}; };
  Targets targets{.labels = array(Type::int64, 1, rows)};
  if (has_teacher) targets.teacher = layer();
  const Objective objective{.divergence = has_teacher ? Divergence::jsd : Divergence::none};
  const auto call = [&] {
    forward_backward(context, layer(), targets, objective, {.loss = array(Type::float32, 0, 1)},
                     LinearGradient{array(type, 2, rows), array(type, 2, 128256)});
  };
  return context.workspace_bytes(call) >> 20;
}

TEST(Blocks, HoldMostOfEachRowByDefaultForAnyNumberOfRows) {
  constexpr std::size_t float32_sums = std::size_t{128256} * 4096 * 4 >> 20;
  for (const Place& place : places()) {
    for (const Type type : logit_types) {
      for (const std::int64_t rows : {8192, 81920, 262144}) {
        for (const bool has_teacher : {false, true}) {
          SCOPED_TRACE(testing::Message() << place.name << "; " << static_cast<int>(type) << "; "
                                          << rows << "; " << has_teacher);
          Context context = make_context(place);
          const std::size_t mebibytes =
              plan_large_head(context, place.memory, type, rows, has_teacher);
          // Taller groups may be worth recomputing a few columns.
          EXPECT_GT(block_shape(context).second, 128256 * 3 / 4);
          const bool grows = rows > 8192 && type != Type::float32;
          EXPECT_LE(mebibytes, 1100 + (grows ? float32_sums : 0));
        }
      }
    }
  }
}

TEST(Blocks, AreSmallOnTheHostByDefault) {
  Context context = make_context(places()[0]);
  EXPECT_LT(plan_large_head(context, Memory::host, Type::float32, 2048, false), 300);
  EXPECT_EQ(block_shape(context).first, 512);
}

TEST(Blocks, TakeNoMemoryForAFrozenHeadOrTrunk) {
  const Place& place = places()[0];
  const auto bytes = [&](bool hidden, bool weight) {
    const StoredProblem stored(place.memory, head_problem(64),
                               {.hidden_gradient = hidden, .weight_gradient = weight});
    return bytes_within(1 << 30, place, stored);
  };
  // The weight's gradient reuses the memory of the hidden gradient's sums.
  EXPECT_EQ(bytes(true, false), bytes(true, true));
  EXPECT_LT(bytes(false, false), bytes(false, true));
  EXPECT_LT(bytes(false, false), bytes(true, false));
}

}  // namespace
}  // namespace kloss::test
