#include "kloss/nccl.hpp"

#include <exception>
#include <stdexcept>
#include <string>
#include <thread>

#ifdef KLOSS_HAS_MPI
#include "comm/mpi_status.hpp"
#include "kloss/mpi.hpp"
#endif

namespace kloss {
namespace {

void check_nccl(ncclResult_t status, const char* call, ncclComm_t communicator) {
  // A non-blocking communicator returns before the collective is on the stream.
  while (status == ncclInProgress) {
    std::this_thread::yield();
    const ncclResult_t asked = ncclCommGetAsyncError(communicator, &status);
    if (asked != ncclSuccess) status = asked;
  }
  if (status == ncclSuccess) return;
  const std::string detail = ncclGetLastError(communicator);
  throw std::runtime_error(std::string("kloss: ") + call + " failed: " +
                           ncclGetErrorString(status) + (detail.empty() ? "" : ": ") + detail);
}

cudaStream_t stream_of(const Queue& queue) {
  if (queue.memory() != Memory::device) {
    throw std::invalid_argument(
        "kloss::NcclCommunicator: the context runs on the host; NCCL needs one on a GPU");
  }
  return static_cast<cudaStream_t>(queue.stream());
}

/// ncclCommDestroy waits for the collectives and the other ranks, and so may hang after a failure.
[[maybe_unused]] ncclResult_t destroy_or_abort(ncclComm_t communicator) {
  ncclResult_t status = ncclSuccess;
  const bool healthy = ncclCommGetAsyncError(communicator, &status) == ncclSuccess &&
                       status == ncclSuccess && std::uncaught_exceptions() == 0;
  return healthy ? ncclCommDestroy(communicator) : ncclCommAbort(communicator);
}

}  // namespace

NcclCommunicator::NcclCommunicator(ncclComm_t communicator) : communicator_(communicator) {
  if (communicator == nullptr) {
    throw std::invalid_argument("kloss::NcclCommunicator: the communicator is null");
  }
  check_nccl(ncclCommUserRank(communicator, &rank_), "ncclCommUserRank", communicator);
  check_nccl(ncclCommCount(communicator, &size_), "ncclCommCount", communicator);
}

void NcclCommunicator::all_gather(const Queue& queue, void* parts, std::size_t bytes) {
  check_nccl(ncclAllGather(static_cast<char*>(parts) + bytes * rank_, parts, bytes, ncclChar,
                           communicator_, stream_of(queue)),
             "ncclAllGather", communicator_);
}

void NcclCommunicator::all_reduce(const Queue& queue, float* values, std::size_t count) {
  check_nccl(
      ncclAllReduce(values, values, count, ncclFloat32, ncclSum, communicator_, stream_of(queue)),
      "ncclAllReduce", communicator_);
}

#ifdef KLOSS_HAS_MPI
OwnedNccl make_nccl(MPI_Comm communicator) {
  const MpiCommunicator ranks(communicator);
  // The status is broadcast too, so that no rank waits for a rank 0 that has thrown.
  struct {
    ncclUniqueId id;
    ncclResult_t status;
  } invitation{};
  if (ranks.rank() == 0) invitation.status = ncclGetUniqueId(&invitation.id);
  detail::check_mpi(MPI_Bcast(&invitation, sizeof invitation, MPI_BYTE, 0, communicator),
                    "MPI_Bcast");
  check_nccl(invitation.status, "ncclGetUniqueId", nullptr);
  ncclComm_t made = nullptr;
  const ncclResult_t status = ncclCommInitRank(&made, ranks.size(), invitation.id, ranks.rank());
  check_nccl(status, "ncclCommInitRank", made);
  return {made, destroy_or_abort};
}
#endif

}  // namespace kloss
