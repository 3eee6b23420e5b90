// Hard labels beside a softened teacher, from both models' hidden states, within a memory budget.
#include <Kokkos_Core.hpp>
#include <cmath>
#include <cstdio>
#include <kloss/kloss.hpp>

template <class T>
using Matrix = Kokkos::View<T**, Kokkos::LayoutRight>;

int main(int argc, char** argv) try {
  const Kokkos::ScopeGuard kokkos(argc, argv);
  const int rows = 256;
  const int vocab_size = 32000;
  const Matrix<kloss::bfloat16> hidden("hidden", rows, 32);
  const Matrix<kloss::bfloat16> weight("weight", vocab_size, 32);
  const Matrix<kloss::bfloat16> teacher_hidden("teacher_hidden", rows, 64);
  const Matrix<kloss::bfloat16> teacher_weight("teacher_weight", vocab_size, 64);
  const Matrix<kloss::bfloat16> d_hidden("d_hidden", rows, 32);
  const Matrix<float> d_weight("d_weight", vocab_size, 32);
  const Kokkos::View<int*> labels("labels", rows);
  const Kokkos::View<float> loss("loss");
  const Kokkos::View<float> kl("kl");

  // docs: begin
  kloss::Context context(Kokkos::DefaultExecutionSpace(), {.workspace_budget = 16 << 20});
  const kloss::Objective objective{.label_weight = 0.5F,
                                   .divergence = kloss::Divergence::forward_kl,
                                   .divergence_weight = 0.5F * 2 * 2,  // times temperature squared
                                   .distillation_temperature = 2};
  const auto step = [&] {
    kloss::forward_backward(
        context, kloss::Linear{hidden, weight},
        {.labels = labels, .teacher = kloss::Linear{teacher_hidden, teacher_weight}}, objective,
        {.loss = loss, .reduced = {.divergence = kl}},
        kloss::LinearGradient{.hidden = d_hidden, .weight = kloss::add_to(d_weight)});
  };
  const std::size_t bytes = context.workspace_bytes(step);  // optional; runs nothing
  step();
  // docs: end

  float result = 0;
  Kokkos::deep_copy(result, loss);
  std::printf("loss %f in %zu bytes of workspace\n", result, bytes);
  return std::abs(result - 0.5 * std::log(vocab_size)) < 1e-5 && bytes <= 16 << 20 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
