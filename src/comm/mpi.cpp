#include "kloss/mpi.hpp"

#include <algorithm>
#include <climits>

#include "comm/mpi_status.hpp"

#if defined(OPEN_MPI) && __has_include(<mpi-ext.h>)
#include <mpi-ext.h>
#endif

namespace kloss {
namespace {

using detail::check_mpi;

/// MPI counts are ints.
constexpr std::size_t most_elements = INT_MAX;

bool is_cuda_aware() {
#if defined(MPIX_CUDA_AWARE_SUPPORT) || (defined(MPICH_NUMVERSION) && MPICH_NUMVERSION >= 40100000)
  return MPIX_Query_cuda_support() == 1;
#else
  return false;
#endif
}

void refuse(const std::string& reason) {
  throw std::invalid_argument("kloss::MpiCommunicator: " + reason);
}

}  // namespace

MpiCommunicator::MpiCommunicator(MPI_Comm communicator) : communicator_(communicator) {
  int started = 0;
  int ended = 0;
  check_mpi(MPI_Initialized(&started), "MPI_Initialized");
  check_mpi(MPI_Finalized(&ended), "MPI_Finalized");
  if (started == 0 || ended != 0) refuse("MPI is not running; call MPI_Init first");
  if (communicator == MPI_COMM_NULL) refuse("the communicator is MPI_COMM_NULL");
  int joins_two_groups = 0;
  check_mpi(MPI_Comm_test_inter(communicator, &joins_two_groups), "MPI_Comm_test_inter");
  if (joins_two_groups != 0) refuse("the communicator must be an intracommunicator");
  check_mpi(MPI_Comm_rank(communicator, &rank_), "MPI_Comm_rank");
  check_mpi(MPI_Comm_size(communicator, &size_), "MPI_Comm_size");
  cuda_aware_ = is_cuda_aware();
}

char* MpiCommunicator::expose(const Queue& queue, void* buffer, std::size_t bytes,
                              std::size_t first, std::size_t count) {
  char* const original = static_cast<char*>(buffer);
  if (queue.memory() == Memory::host || (cuda_aware_ && queue.stream() != nullptr)) {
    queue.wait();
    return original;
  }
  if (staging_.size() < bytes) staging_.resize(bytes);
  queue.copy_to_host(staging_.data() + first, original + first, count);
  return staging_.data();
}

void MpiCommunicator::all_gather(const Queue& queue, void* parts, std::size_t bytes) {
  const std::size_t words = bytes / sizeof(std::uint64_t);
  if (words > most_elements) refuse("a part of " + std::to_string(bytes) + " bytes is too large");
  char* const exposed = expose(queue, parts, bytes * size_, bytes * rank_, bytes);
  check_mpi(MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, exposed, static_cast<int>(words),
                          MPI_UINT64_T, communicator_),
            "MPI_Allgather");
  if (exposed != parts) queue.copy_from_host(parts, exposed, bytes * size_);
}

void MpiCommunicator::all_reduce(const Queue& queue, float* values, std::size_t count) {
  for (std::size_t first = 0; first < count; first += most_elements) {
    const std::size_t piece = std::min(most_elements, count - first);
    const std::size_t bytes = piece * sizeof(float);
    void* const exposed = expose(queue, values + first, bytes, 0, bytes);
    check_mpi(MPI_Allreduce(MPI_IN_PLACE, exposed, static_cast<int>(piece), MPI_FLOAT, MPI_SUM,
                            communicator_),
              "MPI_Allreduce");
    if (exposed != values + first) queue.copy_from_host(values + first, exposed, bytes);
  }
}

}  // namespace kloss
