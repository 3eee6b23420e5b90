// Cross-entropy and z-loss on stored logits, with the gradient written over them.
#include <Kokkos_Core.hpp>
#include <cmath>
#include <cstdio>
#include <kloss/kloss.hpp>

int main(int argc, char** argv) try {
  const Kokkos::ScopeGuard kokkos(argc, argv);
  const int rows = 16;
  const int vocab_size = 50257;

  // docs: begin
  Kokkos::View<kloss::bfloat16**, Kokkos::LayoutRight> logits("logits", rows, vocab_size);
  Kokkos::View<int*> labels("labels", rows);
  Kokkos::View<float> loss("loss");

  kloss::Context context{Kokkos::DefaultExecutionSpace()};
  kloss::forward_backward(context, logits, {.labels = labels}, {.z_weight = 1e-4F}, {.loss = loss},
                          logits);
  // docs: end

  float result = 0;
  Kokkos::deep_copy(result, loss);
  const double log_size = std::log(vocab_size);
  const double answer = log_size + 1e-4 * log_size * log_size;
  std::printf("%s: loss %f, expected %f\n", context.description().c_str(), result, answer);
  return std::abs(result - answer) < 1e-5 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
