// Makes any MPI CUDA-aware, through its profiling interface. As in a real one, the copies are on a
// stream that waits for no other, so a missing fence gives stale values.
#include <kloss/mpi.hpp>
#include <thread>

#include "ranks/split.hpp"
#include "support/cuda_graph.hpp"
#include "support/environment.hpp"

namespace {

/// Set while MPI is to take device memory.
const kloss::test::Stream* transfers = nullptr;
int device_collectives = 0;

template <class Collective>
int through_host(void* buffer, int count, MPI_Datatype type, Collective collective) {
  cudaPointerAttributes where{};
  if (transfers != nullptr) cudaPointerGetAttributes(&where, buffer);
  if (where.type != cudaMemoryTypeDevice) return collective(buffer);
  ++device_collectives;
  int size = 0;
  MPI_Type_size(type, &size);
  std::vector<char> host(static_cast<std::size_t>(count) * size);
  const auto copy = [&](void* target, const void* source) {
    const cudaStream_t stream = transfers->space().cuda_stream();
    EXPECT_EQ(cudaMemcpyAsync(target, source, host.size(), cudaMemcpyDefault, stream), cudaSuccess);
    EXPECT_EQ(cudaStreamSynchronize(stream), cudaSuccess);
  };
  copy(host.data(), buffer);
  const int status = collective(host.data());
  copy(buffer, host.data());
  return status;
}

}  // namespace

int MPI_Allgather(const void* sent, int sent_count, MPI_Datatype sent_type, void* parts, int count,
                  MPI_Datatype type, MPI_Comm ranks) {
  return through_host(parts, count * kloss::test::world_size(), type, [&](void* buffer) {
    return PMPI_Allgather(sent, sent_count, sent_type, buffer, count, type, ranks);
  });
}

int MPI_Allreduce(const void* sent, void* values, int count, MPI_Datatype type, MPI_Op operation,
                  MPI_Comm ranks) {
  return through_host(values, count, type, [&](void* buffer) {
    return PMPI_Allreduce(sent, buffer, count, type, operation, ranks);
  });
}

namespace kloss::test {
namespace {

// A layer gathers on the context's stream, and reduces on a second one.
TEST(CudaAwareness, WaitsForTheStreamThatMadeTheData) {
  Random random(1);
  const Problem whole{.labels = random.labels(300, 5000), .linear = random.layer(300, 5000, 64)};
  const Range range = even_split(5000);
  const Stream own;
  const Stream stream;
  const auto result = [&](const char* aware) {
    const Variable setting("KLOSS_MPI_CUDA_AWARE", aware);
    MpiCommunicator ranks(MPI_COMM_WORLD);
    Context context(stream.space(), sharded(&ranks, range));
    const StoredProblem other(Memory::device, part_of({.labels = random.labels(300, 5000),
                                                       .linear = random.layer(300, 5000, 64)},
                                                      range));
    const StoredProblem stored(Memory::device, part_of(whole, range));
    other.call(context);
    const auto delay = [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(50)); };
    EXPECT_EQ(cudaLaunchHostFunc(stream.space().cuda_stream(), delay, nullptr), cudaSuccess);
    stored.call(context);
    context.check();
    return stored.observe();
  };
  const Observed staged = result("0");
  transfers = &own;
  EXPECT_TRUE(result("1") == staged);
  transfers = nullptr;
  EXPECT_GE(device_collectives, 4);
}

}  // namespace
}  // namespace kloss::test
