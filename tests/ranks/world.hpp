// The ranks of a test run. Every rank runs every test, on the same seeded problems.
#pragma once

#include <memory>

#include "support/machine.hpp"

namespace kloss::test {

int world_rank();
int world_size();

/// Whether `values` has the same bits on every rank.
bool same_on_all_ranks(const std::vector<double>& values);
bool same_on_all_ranks(const std::string& text);
std::vector<double> sum_over_ranks(std::vector<double> values);
/// So that all ranks leave a loop together.
bool any_rank_failed();

/// Passes collectives on, and counts them.
class CountingCommunicator final : public Communicator {
 public:
  explicit CountingCommunicator(Communicator& inner) : inner_(inner) {}

  int rank() const override { return inner_.rank(); }
  int size() const override { return inner_.size(); }
  void all_gather(const Queue& queue, void* parts, std::size_t bytes) override {
    gathered_bytes.push_back(bytes);
    inner_.all_gather(queue, parts, bytes);
  }
  void all_reduce(const Queue& queue, float* values, std::size_t count) override {
    ++reductions;
    inner_.all_reduce(queue, values, count);
  }

  std::vector<std::size_t> gathered_bytes;
  int reductions = 0;

 private:
  Communicator& inner_;
};

struct ShardedPlace : Place {
  Communicator* communicator;
};

/// Each of `places()` with MPI, and the device with NCCL if the run has it.
const std::vector<ShardedPlace>& sharded_places();

/// Both are null without NCCL.
Communicator* nccl_communicator();
void* nccl_handle();

}  // namespace kloss::test
