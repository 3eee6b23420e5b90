// The C API with the caller's transports and stream, in a program that has started Kokkos itself.
#include <kloss/kloss.h>
#include <mpi.h>

#include "ranks/split.hpp"

namespace kloss::test {
namespace {

void expect_sharded_loss(kloss_context_options options) {
  const Memory memory = options.memory == KLOSS_HOST ? Memory::host : Memory::device;
  options.size = sizeof options;
  options.shard_start = 3 * world_rank();
  options.shard_width = 3;
  options.check_calls = 1;
  kloss_context* context = nullptr;
  ASSERT_EQ(kloss_context_create(&options, &context), KLOSS_SUCCESS) << kloss_last_error();

  const GuardedArray values(memory, Type::float32, {1, 3}, {0, 0, 0});
  const GuardedArray loss(memory, Type::float32, {});
  const kloss_source logits{sizeof logits, 1, 3, {values.array().data, KLOSS_FLOAT32}};
  kloss_outputs outputs = KLOSS_OUTPUTS_INIT;
  outputs.rows[KLOSS_LOG_SUM_EXP] = {loss.array().data, KLOSS_FLOAT32};
  EXPECT_EQ(kloss_forward(context, &logits, nullptr, nullptr, &outputs, nullptr), KLOSS_SUCCESS)
      << kloss_last_error();
  EXPECT_EQ(kloss_context_check(context), KLOSS_SUCCESS);
  EXPECT_NEAR(loss.read().at(0), std::log(3 * world_size()), 1e-6);
  kloss_context_destroy(context);
}

TEST(CApi, BorrowsEachTransport) {
  MPI_Comm world = MPI_COMM_WORLD;
  expect_sharded_loss({.mpi_comm = &world});
  if (places().back().memory == Memory::device)
    expect_sharded_loss({.memory = KLOSS_DEVICE, .mpi_comm = &world});
  if (void* handle = nccl_handle())
    expect_sharded_loss({.memory = KLOSS_DEVICE, .nccl_comm = handle});
}

}  // namespace
}  // namespace kloss::test
