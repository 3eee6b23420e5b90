// A clipped policy-gradient loss with an entropy bonus, from per-row outputs and their gradients.
// The program fails unless its gradient equals the finite differences of the reference.
#include <Kokkos_Core.hpp>
#include <cmath>
#include <cstdio>
#include <kloss/kloss.hpp>
#include <kloss/reference.hpp>

using Matrix = Kokkos::View<float**, Kokkos::LayoutRight>;
using Vector = Kokkos::View<float*>;

constexpr float clip = 0.2F;
constexpr float bonus = 0.01F;

/// Overwrites the logits with the gradient of the mean over rows of
/// -min(r A, clip(r) A) - bonus * entropy, where r = exp(log_prob - old_log_prob).
void policy_gradient(kloss::Context& context, const Matrix& logits,
                     const Kokkos::View<int*>& actions, const Vector& old_log_prob,
                     const Vector& advantage) {
  // docs: begin
  const int rows = logits.extent_int(0);
  const Vector log_prob("log_prob", rows);
  const Vector d_log_prob("d_log_prob", rows);
  const Vector d_entropy("d_entropy", rows);
  const Matrix saved("saved", rows, kloss::saved_width);

  kloss::forward(context, logits, {.labels = actions}, {}, {.rows = {.log_prob = log_prob}}, saved);
  Kokkos::parallel_for(
      rows, KOKKOS_LAMBDA(int i) {
        const float ratio = expf(log_prob(i) - old_log_prob(i));
        const bool clipped = advantage(i) > 0 ? ratio > 1 + clip : ratio < 1 - clip;
        d_log_prob(i) = clipped ? 0 : -ratio * advantage(i) / static_cast<float>(rows);
        d_entropy(i) = -bonus / static_cast<float>(rows);
      });
  kloss::backward(context, logits, {.labels = actions}, {}, saved,
                  {.rows = {.log_prob = d_log_prob, .entropy = d_entropy}}, logits);
  // docs: end
}

namespace {

namespace reference = kloss::reference;

// Rows 0 and 1 are clipped, from above and from below; rows 2 and 3 are not.
const reference::Problem rollout{{{2, 0, -1}, {0, 1, 2}, {1, 1, 0}, {-1, 0.5, 0}}, {{0, 0, 1, 2}}};
const std::vector<double> old_log_probs{-1, -1, -0.9, -2};
const std::vector<double> advantages{1, -2, 0.5, -1.5};

double loss_of(const reference::Problem& problem) {
  const reference::Result result = reference::evaluate(problem);
  double sum = 0;
  for (std::size_t i = 0; i < advantages.size(); ++i) {
    const double ratio = std::exp(result.rows[reference::log_prob][i].exact - old_log_probs[i]);
    const double clipped = std::clamp(ratio, 1.0 - clip, 1.0 + clip);
    sum -= std::min(ratio * advantages[i], clipped * advantages[i]);
    sum -= bonus * result.rows[reference::entropy][i].exact;
  }
  return sum / static_cast<double>(advantages.size());
}

template <class View, class T>
View filled(const View& view, const std::vector<T>& values) {
  const auto host = Kokkos::create_mirror_view(view);
  std::copy(values.begin(), values.end(), host.data());
  Kokkos::deep_copy(view, host);
  return view;
}

}  // namespace

int main(int argc, char** argv) try {
  const Kokkos::ScopeGuard kokkos(argc, argv);
  kloss::Context context{Kokkos::DefaultExecutionSpace()};
  const Matrix logits = filled(Matrix("logits", 4, 3), rollout.logits.values);
  policy_gradient(context, logits, filled(Kokkos::View<int*>("actions", 4), *rollout.labels),
                  filled(Vector("old", 4), old_log_probs),
                  filled(Vector("advantage", 4), advantages));

  const auto gradient = Kokkos::create_mirror_view_and_copy(Kokkos::HostSpace(), logits);
  int misses = 0;
  for (std::size_t i = 0; i < gradient.size(); ++i) {
    reference::Problem above = rollout;
    reference::Problem below = rollout;
    above.logits.values[i] += 1e-5;
    below.logits.values[i] -= 1e-5;
    const double slope = (loss_of(above) - loss_of(below)) / 2e-5;
    std::printf("%10.7f, by finite differences %10.7f\n", gradient.data()[i], slope);
    if (!reference::matches({slope, 3e-5 * std::abs(slope)}, gradient.data()[i])) ++misses;
  }
  return misses == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
