// A fused linear cross-entropy whose vocabulary is split over the MPI ranks. Start it with mpiexec
// or srun, one rank for each GPU.
#include <Kokkos_Core.hpp>
#include <cmath>
#include <cstdio>
#include <kloss/kloss.hpp>
#include <kloss/mpi.hpp>

#ifdef KLOSS_HAS_NCCL
#include <kloss/nccl.hpp>
#endif

namespace {

constexpr int tokens = 16;
constexpr int hidden_size = 64;
constexpr int vocab_size = 50257;

float loss_of_an_untrained_head() {
  // docs: begin
#ifdef KLOSS_HAS_NCCL
  const kloss::OwnedNccl nccl = kloss::make_nccl(MPI_COMM_WORLD);
  kloss::NcclCommunicator ranks(nccl.get());  // or your own ncclComm_t
#else
  kloss::MpiCommunicator ranks(MPI_COMM_WORLD);
#endif
  const int start = vocab_size * ranks.rank() / ranks.size();
  const int width = vocab_size * (ranks.rank() + 1) / ranks.size() - start;
  kloss::Context context(Kokkos::DefaultExecutionSpace(),
                         {.shard = kloss::Shard{&ranks, start, width}});

  using Matrix = Kokkos::View<kloss::bfloat16**, Kokkos::LayoutRight>;
  const Matrix hidden("hidden", tokens, hidden_size);  // the same on every rank
  const Matrix weight("weight", width, hidden_size);   // this rank's part
  const Matrix d_hidden("d_hidden", tokens, hidden_size);
  const Matrix d_weight("d_weight", width, hidden_size);
  const Kokkos::View<int*> labels("labels", tokens);
  const Kokkos::View<float> loss("loss");
  kloss::forward_backward(context, kloss::Linear{hidden, weight}, {.labels = labels}, {},
                          {.loss = loss}, kloss::LinearGradient{d_hidden, d_weight});
  // docs: end

  float result = 0;
  Kokkos::deep_copy(result, loss);
  return result;
}

}  // namespace

int main(int argc, char** argv) try {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
  Kokkos::initialize(argc, argv);  // gives each rank of a node its own GPU
  const float loss = loss_of_an_untrained_head();
  Kokkos::finalize();
  MPI_Finalize();
  std::printf("loss %f, expected %f\n", loss, std::log(vocab_size));
  return std::abs(loss - std::log(vocab_size)) < 1e-5 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return MPI_Abort(MPI_COMM_WORLD, 1);
}
