#include "world.hpp"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

#ifdef KLOSS_HAS_MPI
#include "kloss/mpi.hpp"
#endif
#ifdef KLOSS_HAS_NCCL
#include "kloss/nccl.hpp"
#endif

namespace kloss::perf {
namespace {

class Alone final : public Communicator {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  void all_gather(const Queue& /*queue*/, void* /*parts*/, std::size_t /*bytes*/) override {}
  void all_reduce(const Queue& /*queue*/, float* /*values*/, std::size_t /*count*/) override {}
};

[[maybe_unused]] bool needs_mpi(int argc, char** argv) {
  for (const char* name :
       {"OMPI_COMM_WORLD_SIZE", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "SLURM_STEP_ID"}) {
    if (std::getenv(name) != nullptr) return true;
  }
  return std::any_of(argv, argv + argc, [](std::string_view word) {
    return word.starts_with("--transport=") &&
           (word.find("mpi") != word.npos || word.find("nccl") != word.npos);
  });
}

}  // namespace

#ifdef KLOSS_HAS_MPI
World::World(int& argc, char**& argv) : started_(needs_mpi(argc, argv)) {
  if (!started_) return;
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
  MPI_Comm_size(MPI_COMM_WORLD, &size_);
}

World::~World() {
  nccl_.reset();
  if (started_) MPI_Finalize();
}

std::vector<double> World::reduce(std::vector<double> values, bool largest) const {
  if (size_ == 1) return values;
  MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_DOUBLE,
                largest ? MPI_MAX : MPI_SUM, MPI_COMM_WORLD);
  return values;
}

void World::abort_if_shared() const {
  if (size_ > 1) MPI_Abort(MPI_COMM_WORLD, 1);
}
#else
World::World(int& /*argc*/, char**& /*argv*/) {}
World::~World() = default;
std::vector<double> World::reduce(std::vector<double> values, bool /*largest*/) const {
  return values;
}
void World::abort_if_shared() const {}
#endif

Communicator* World::communicator(const std::string& transport) {
  if (transport == "none") return nullptr;
  std::unique_ptr<Communicator>& made = communicators_[transport];
  if (made) return made.get();
  if (transport == "self") made = std::make_unique<Alone>();
#ifdef KLOSS_HAS_MPI
  if (transport == "mpi") made = std::make_unique<MpiCommunicator>(MPI_COMM_WORLD);
#ifdef KLOSS_HAS_NCCL
  if (transport == "nccl") {
    nccl_ = make_nccl(MPI_COMM_WORLD);
    made = std::make_unique<NcclCommunicator>(static_cast<ncclComm_t>(nccl_.get()));
  }
#endif
#endif
  if (!made) throw std::invalid_argument("this build has no transport " + transport);
  return made.get();
}

}  // namespace kloss::perf
