// The ranks that share the vocabulary: one, unless the program runs under MPI.
#pragma once

#include <kloss/kloss.hpp>
#include <stdexcept>

#ifdef KLOSS_HAS_MPI
#include <kloss/mpi.hpp>
#endif

namespace demo {

class Ranks {
 public:
  explicit Ranks(bool mpi) {
    if (!mpi) return;
#ifdef KLOSS_HAS_MPI
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
    communicator_ = {new kloss::MpiCommunicator(MPI_COMM_WORLD), [](kloss::Communicator* used) {
                       delete used;
                       MPI_Finalize();
                     }};
#else
    throw std::runtime_error("kloss was built without MPI");
#endif
  }

  int rank() const { return communicator_ ? communicator_->rank() : 0; }
  int size() const { return communicator_ ? communicator_->size() : 1; }

  /// This rank's words.
  kloss::Shard share(int vocab_size) const {
    const int start = vocab_size * rank() / size();
    return {communicator_.get(), start, vocab_size * (rank() + 1) / size() - start};
  }

  kloss::ContextOptions options(int vocab_size) const {
    return {.shard = communicator_ ? std::optional(share(vocab_size)) : std::nullopt};
  }

 private:
  std::shared_ptr<kloss::Communicator> communicator_;
};

}  // namespace demo
