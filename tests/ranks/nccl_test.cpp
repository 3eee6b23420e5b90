// NCCL never waits for the device; MPI does. Built when the library has NCCL.
#include <kloss/nccl.hpp>

#include "ranks/split.hpp"
#include "support/cuda_graph.hpp"
#include "support/refusals.hpp"

namespace kloss::test {
namespace {

Problem jsd_problem() {
  Random random(1);
  return {.logits = random.matrix(5, 40000),
          .labels = random.labels(5, 40000),
          .teacher = random.matrix(5, 40000),
          .divergence = reference::Divergence::jsd};
}

TEST(Nccl, IsCapturedInAGraph) {
  if (nccl_communicator() == nullptr) GTEST_SKIP() << "NCCL is tested with one rank and with two";
  const Range range = even_split(40000);
  const Problem part = part_of(jsd_problem(), range);
  const Stream stream;
  Context context(stream.space(), sharded(nccl_communicator(), range));
  const StoredProblem warm(Memory::device, part);
  warm.call(context);
  const StoredProblem stored(Memory::device, part);
  const Graph graph(stream, [&] { stored.call(context); });
  EXPECT_TRUE(stored.outputs_untouched());
  graph.replay();
  graph.replay();
  EXPECT_TRUE(stored.observe() == warm.observe());
  expect_close("loss", {reference::evaluate(jsd_problem()).loss}, stored.observe().loss);
}

TEST(Nccl, RefusesAHostContextAndANullHandle) {
  expect_refusal("the communicator is null", [] { NcclCommunicator{nullptr}; });
  if (nccl_communicator() == nullptr) return;
  expect_refusal("NCCL needs one on a GPU",
                 [] { make_context(places()[0], sharded(nccl_communicator(), even_split(8))); });
}

TEST(Nccl, IsAbortedByAnExceptionThatTheOtherRanksDoNotShare) {
  if (nccl_communicator() == nullptr) GTEST_SKIP() << "NCCL is tested with one rank and with two";
  OwnedNccl owned = make_nccl(MPI_COMM_WORLD);
  if (world_rank() == 0) {
    EXPECT_THROW(
        {
          const OwnedNccl unwound = std::move(owned);
          throw std::runtime_error("a failure");
        },
        std::runtime_error);
  }
  // Rank 0 must get here without the others' help.
  EXPECT_FALSE(any_rank_failed());
  if (owned) EXPECT_EQ(ncclCommAbort(owned.release()), ncclSuccess);
}

TEST(Mpi, RefusesToBeCaptured) {
  const Range range = even_split(40000);
  const Stream stream;
  Context context(stream.space(), sharded(sharded_places()[0].communicator, range));
  const StoredProblem stored(Memory::device, part_of(jsd_problem(), range));
  stored.call(context);
  const Graph graph(stream, [&] {
    expect_refusal("cannot be captured in a graph", [&] { stored.call(context); });
  });
}

}  // namespace
}  // namespace kloss::test
