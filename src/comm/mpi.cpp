#include "kloss/mpi.hpp"

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <string_view>

#include "backend/refusal.hpp"
#include "comm/disagreement.hpp"
#include "comm/mpi_status.hpp"

#if defined(OPEN_MPI) && __has_include(<mpi-ext.h>)
#include <mpi-ext.h>
#endif

namespace kloss {
namespace {

using detail::check_mpi;

/// MPI counts are ints.
constexpr std::size_t most_elements = INT_MAX;

[[noreturn]] void refuse(const std::string& reason) { detail::refuse("MpiCommunicator", reason); }

std::string_view environment(const char* name) {
  const char* const value = std::getenv(name);
  return value == nullptr ? "" : value;
}

/// This asks the loaded library, since Cray's may replace the MPICH that kloss was built with.
bool is_cray() {
  char version[MPI_MAX_LIBRARY_VERSION_STRING];
  int length = 0;
  check_mpi(MPI_Get_library_version(version, &length), "MPI_Get_library_version");
  return std::string_view(version, length).find("CRAY MPICH") != std::string_view::npos;
}

bool is_cuda_aware() {
  if (const std::string_view told = environment("KLOSS_MPI_CUDA_AWARE"); !told.empty()) {
    if (told != "0" && told != "1")
      refuse("KLOSS_MPI_CUDA_AWARE is " + std::string(told) + "; it must be 0 or 1");
    return told == "1";
  }
  if (is_cray()) return environment("MPICH_GPU_SUPPORT_ENABLED") == "1";
  int supported = 0;
#if defined(MPIX_CUDA_AWARE_SUPPORT)
  supported = MPIX_Query_cuda_support();
#elif defined(MPIX_GPU_SUPPORT_CUDA)
  check_mpi(MPIX_GPU_query_support(MPIX_GPU_SUPPORT_CUDA, &supported), "MPIX_GPU_query_support");
#endif
  return supported != 0;
}

/// MPI may hang or end the job if the ranks of one collective have different sizes.
void expect_same_size(MPI_Comm communicator, std::size_t bytes) {
  // The greatest negated size gives the least size.
  std::int64_t most[] = {static_cast<std::int64_t>(bytes), -static_cast<std::int64_t>(bytes)};
  check_mpi(MPI_Allreduce(MPI_IN_PLACE, most, 2, MPI_INT64_T, MPI_MAX, communicator),
            "MPI_Allreduce");
  if (most[0] != -most[1]) throw detail::Refusal(detail::other_sizes());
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
  if (queue.memory() == Memory::host || cuda_aware_) {
    // MPI knows nothing of streams, so the queue's work must have ended.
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
  expect_same_size(communicator_, bytes);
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
