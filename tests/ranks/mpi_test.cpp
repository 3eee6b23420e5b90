// When MPI is trusted with a device's memory.
#include <cstring>
#include <kloss/mpi.hpp>

#include "ranks/world.hpp"
#include "support/environment.hpp"
#include "support/refusals.hpp"

namespace {
const char* claimed_library = nullptr;
}

// MPI's profiling interface lets a program replace any of its functions.
int MPI_Get_library_version(char* version, int* resultlen) {
  if (claimed_library == nullptr) return PMPI_Get_library_version(version, resultlen);
  *resultlen = std::snprintf(version, MPI_MAX_LIBRARY_VERSION_STRING, "%s", claimed_library);
  return MPI_SUCCESS;
}

namespace kloss::test {
namespace {

/// Claims a device for host memory, and notes what it is asked.
struct NotingQueue final : Queue {
  mutable std::string asked;

  Memory memory() const override { return Memory::device; }
  void* stream() const override { return nullptr; }  // CUDA's default stream
  void wait() const override { asked += "wait "; }
  void copy_to_host(void* target, const void* source, std::size_t bytes) const override {
    asked += "down ";
    std::memcpy(target, source, bytes);
  }
  void copy_from_host(void* target, const void* source, std::size_t bytes) const override {
    asked += "up ";
    std::memcpy(target, source, bytes);
  }
};

std::string steps_of_a_sum() {
  const NotingQueue queue;
  float value = 2;
  MpiCommunicator(MPI_COMM_WORLD).all_reduce(queue, &value, 1);
  EXPECT_EQ(value, 2 * world_size());
  return queue.asked;
}

TEST(CudaAwareness, IsWhatTheUserSays) {
  for (const auto& [told, steps] : {std::pair("0", "down up "), std::pair("1", "wait ")}) {
    const Variable setting("KLOSS_MPI_CUDA_AWARE", told);
    EXPECT_EQ(steps_of_a_sum(), steps);
  }
  const Variable setting("KLOSS_MPI_CUDA_AWARE", "yes");
  expect_refusal("KLOSS_MPI_CUDA_AWARE is yes; it must be 0 or 1", steps_of_a_sum);
}

TEST(CudaAwareness, FollowsCraysOwnSwitch) {
  const Variable unset("KLOSS_MPI_CUDA_AWARE", "");
  claimed_library = "MPI VERSION    : CRAY MPICH version 8.1.28";
  for (const auto& [enabled, steps] : {std::pair("", "down up "), std::pair("1", "wait ")}) {
    const Variable setting("MPICH_GPU_SUPPORT_ENABLED", enabled);
    EXPECT_EQ(steps_of_a_sum(), steps);
  }
  claimed_library = nullptr;
}

}  // namespace
}  // namespace kloss::test
