// A clipped policy-gradient loss with an entropy bonus, from a linear head in three GEMMs.
// The program fails unless its loss and gradients equal the reference's, by finite differences.
#include <Kokkos_Core.hpp>
#include <cmath>
#include <cstdio>
#include <kloss/kloss.hpp>
#include <kloss/reference.hpp>

using Matrix = Kokkos::View<float**, Kokkos::LayoutRight>;
using Vector = Kokkos::View<float*>;

constexpr float clip = 0.2F;
constexpr float bonus = 0.01F;

struct Head {
  Matrix hidden;
  Matrix weight;
};

/// Writes the mean over rows of -min(r A, clip(r) A) - bonus * entropy, and its gradient, where
/// r = exp(log_prob - old_log_prob).
void policy_gradient(kloss::Context& context, const Head& head, const Kokkos::View<int*>& actions,
                     const Vector& old_log_prob, const Vector& advantage,
                     const Kokkos::View<float>& loss, const Head& gradient) {
  const std::size_t rows = actions.size();
  const Vector log_prob("log_prob", rows);
  const Vector entropy("entropy", rows);
  const Vector row_loss("row_loss", rows);
  const Vector by_log_prob("by_log_prob", rows);
  const Vector by_entropy("by_entropy", rows);
  // docs: begin
  const auto of_row = KOKKOS_LAMBDA(std::int64_t i) {
    const float ratio = expf(log_prob(i) - old_log_prob(i));
    const float limited = advantage(i) > 0 ? fminf(ratio, 1 + clip) : fmaxf(ratio, 1 - clip);
    row_loss(i) = -limited * advantage(i) - bonus * entropy(i);
    by_log_prob(i) = limited == ratio ? -ratio * advantage(i) : 0;
    by_entropy(i) = -bonus;
  };
  const auto of_block = [&](const kloss::RowRange& block) {
    Kokkos::parallel_for(Kokkos::RangePolicy<>(block.first, block.second), of_row);
    const auto part = [&](const Vector& all) { return Kokkos::subview(all, block); };
    return kloss::TokenLosses{part(row_loss),
                              {.log_prob = part(by_log_prob), .entropy = part(by_entropy)}};
  };
  kloss::token_loss(context, kloss::Linear{head.hidden, head.weight}, {.labels = actions}, {},
                    {.loss = loss, .rows = {.log_prob = log_prob, .entropy = entropy}},
                    kloss::LinearGradient{gradient.hidden, gradient.weight}, of_block);
  // docs: end
}

namespace {

namespace reference = kloss::reference;

// Rows 0 and 1 are clipped, from above and from below; rows 2 and 3 are not.
const reference::Problem rollout{.labels = {{0, 0, 1, 2}},
                                 .linear = {{{{2, 0, -1}, {0, 1, 2}, {1, 1, 0}, {-1, 0.5, 0}},
                                             {{1, 0, 0}, {0, 1, 0}, {0, 0, 1}}}}};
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

/// How many elements of `gradient` differ from the slopes by that `part` of the layer.
int misses(const Matrix& gradient, reference::Matrix reference::Linear::*part) {
  const auto found = Kokkos::create_mirror_view_and_copy(Kokkos::HostSpace(), gradient);
  int count = 0;
  for (std::size_t i = 0; i < found.size(); ++i) {
    reference::Problem above = rollout;
    reference::Problem below = rollout;
    (*above.linear.*part).values[i] += 1e-5;
    (*below.linear.*part).values[i] -= 1e-5;
    const double slope = (loss_of(above) - loss_of(below)) / 2e-5;
    std::printf("%10.7f, by finite differences %10.7f\n", found.data()[i], slope);
    if (!reference::matches({slope, 3e-5 * std::abs(slope)}, found.data()[i])) ++count;
  }
  return count;
}

}  // namespace

int main(int argc, char** argv) try {
  const Kokkos::ScopeGuard kokkos(argc, argv);
  kloss::Context context{Kokkos::DefaultExecutionSpace()};
  const Head head{filled(Matrix("hidden", 4, 3), rollout.linear->hidden.values),
                  filled(Matrix("weight", 3, 3), rollout.linear->weight.values)};
  const Head gradient{Matrix("d_hidden", 4, 3), Matrix("d_weight", 3, 3)};
  const Kokkos::View<float> loss("loss");
  policy_gradient(context, head, filled(Kokkos::View<int*>("actions", 4), *rollout.labels),
                  filled(Vector("old", 4), old_log_probs),
                  filled(Vector("advantage", 4), advantages), loss, gradient);
  float value = 0;
  Kokkos::deep_copy(value, loss);
  std::printf("loss %.7f, by the reference %.7f\n", value, loss_of(rollout));
  const int wrong = misses(gradient.hidden, &reference::Linear::hidden) +
                    misses(gradient.weight, &reference::Linear::weight);
  return wrong == 0 && reference::matches({loss_of(rollout), 1e-5}, value) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
