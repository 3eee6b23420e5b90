// Available if kloss was built with NCCL, in which case KLOSS_HAS_NCCL is defined.
#pragma once

#include <nccl.h>

#include <memory>

#include "kloss/communicator.hpp"

#ifdef KLOSS_HAS_MPI
#include <mpi.h>
#endif

namespace kloss {

/// Borrows an NCCL communicator, for a context on its GPU. Collectives go on the context's stream,
/// never wait for it, and can be captured in a graph. A failure throws std::runtime_error with
/// NCCL's message.
class NcclCommunicator final : public Communicator {
 public:
  explicit NcclCommunicator(ncclComm_t communicator);

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  void all_gather(const Queue& queue, void* parts, std::size_t bytes) override;
  void all_reduce(const Queue& queue, float* values, std::size_t count) override;

 private:
  ncclComm_t communicator_;
  int rank_ = 0;
  int size_ = 0;
};

#ifdef KLOSS_HAS_MPI
/// Destroy any graph that captured it first. After an error of its own, or while an exception
/// unwinds, it is aborted and not destroyed. Either frees it, so abort it yourself only as
/// `ncclCommAbort(owned.release())`.
using OwnedNccl = std::unique_ptr<ncclComm, ncclResult_t (*)(ncclComm_t)>;

/// Makes an NCCL communicator with the same ranks, each on its current GPU. Collective.
OwnedNccl make_nccl(MPI_Comm communicator);
#endif

}  // namespace kloss
