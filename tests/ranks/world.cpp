#include "ranks/world.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <kloss/mpi.hpp>

#ifdef KLOSS_HAS_NCCL
#include <kloss/nccl.hpp>
#endif

namespace kloss::test {
namespace {

MpiCommunicator& mpi() {
  static MpiCommunicator communicator(MPI_COMM_WORLD);
  return communicator;
}

#ifdef KLOSS_HAS_NCCL
struct Nccl {
  OwnedNccl handle = make_nccl(MPI_COMM_WORLD);
  NcclCommunicator communicator{handle.get()};
};
std::unique_ptr<Nccl> nccl;

/// Ranks that share a GPU take turns on it, so more than two are too slow.
void start_nccl() {
  if (world_size() > 2) return;
  int devices = 0;
  if (cudaGetDeviceCount(&devices) == cudaSuccess && devices < world_size()) {
    // NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
    setenv("NCCL_HOSTID", ("kloss-rank-" + std::to_string(world_rank())).c_str(), 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
  }
  nccl = std::make_unique<Nccl>();
}
#endif

/// Lives within Kokkos's run, which has chosen each rank's GPU.
class Transports final : public testing::Environment {
#ifdef KLOSS_HAS_NCCL
  void SetUp() override { start_nccl(); }
  void TearDown() override { nccl.reset(); }
#endif
};

}  // namespace

int world_rank() { return mpi().rank(); }
int world_size() { return mpi().size(); }

bool same_on_all_ranks(const std::string& text) {
  const std::uint64_t hash = std::hash<std::string>{}(text);
  std::vector<std::uint64_t> all(world_size());
  EXPECT_EQ(MPI_Allgather(&hash, 1, MPI_UINT64_T, all.data(), 1, MPI_UINT64_T, MPI_COMM_WORLD),
            MPI_SUCCESS);
  return all == std::vector(all.size(), hash);
}

bool same_on_all_ranks(const std::vector<double>& values) {
  std::ostringstream text;
  for (const double value : values) text << std::hexfloat << (std::isnan(value) ? NAN : value);
  return same_on_all_ranks(text.str());
}

std::vector<double> sum_over_ranks(std::vector<double> values) {
  EXPECT_EQ(MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_DOUBLE,
                          MPI_SUM, MPI_COMM_WORLD),
            MPI_SUCCESS);
  return values;
}

bool any_rank_failed() { return sum_over_ranks({testing::Test::HasFailure() ? 1.0 : 0.0})[0] > 0; }

Communicator* nccl_communicator() {
#ifdef KLOSS_HAS_NCCL
  if (nccl) return &nccl->communicator;
#endif
  return nullptr;
}

void* nccl_handle() {
#ifdef KLOSS_HAS_NCCL
  if (nccl) return nccl->handle.get();
#endif
  return nullptr;
}

const std::vector<ShardedPlace>& sharded_places() {
  static const std::vector<ShardedPlace> all = [] {
    std::vector<ShardedPlace> list;
    for (const Place& place : places()) {
      // With shards, a device's two schedules are the same.
      if (place.memory == Memory::device && place.schedule == Schedule::portable) continue;
      list.push_back({place, &mpi()});
    }
    if (Communicator* communicator = nccl_communicator()) {
      list.push_back({{"device, NCCL", Memory::device, Schedule::automatic}, communicator});
    }
    return list;
  }();
  return all;
}

}  // namespace kloss::test

int main(int argc, char** argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  if (kloss::test::world_rank() > 0) GTEST_FLAG_SET(brief, true);
  testing::AddGlobalTestEnvironment(new kloss::test::Transports);
  const int status = kloss::test::run_tests(argc, argv);
  MPI_Finalize();
  return status;
}
