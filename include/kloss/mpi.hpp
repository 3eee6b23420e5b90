// Available if kloss was built with MPI, in which case KLOSS_HAS_MPI is defined.
#pragma once

#include <mpi.h>

#include <vector>

#include "kloss/communicator.hpp"

namespace kloss {

/// Borrows an intracommunicator. Its collectives wait for the device, so they cannot be captured in
/// a graph. Device data goes through the host unless the MPI says that it is CUDA-aware; the
/// environment variable KLOSS_MPI_CUDA_AWARE, 0 or 1, overrides that.
///
/// Only the thread that calls kloss calls MPI, so the main thread needs MPI_THREAD_FUNNELED.
///
/// A failure throws std::runtime_error with MPI's message, if the communicator's error handler is
/// MPI_ERRORS_RETURN. MPI's default handler ends the job instead.
class MpiCommunicator final : public Communicator {
 public:
  explicit MpiCommunicator(MPI_Comm communicator);

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  void all_gather(const Queue& queue, void* parts, std::size_t bytes) override;
  void all_reduce(const Queue& queue, float* values, std::size_t count) override;

 private:
  /// Where MPI can reach the buffer, of which [first, first + count) is to be sent.
  char* expose(const Queue& queue, void* buffer, std::size_t bytes, std::size_t first,
               std::size_t count);

  MPI_Comm communicator_;
  int rank_ = 0;
  int size_ = 0;
  bool cuda_aware_ = false;
  std::vector<char> staging_;
};

}  // namespace kloss
