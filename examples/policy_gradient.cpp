// A clipped policy-gradient loss with an entropy bonus, from a linear head in three GEMMs.
// The program fails unless its gradients equal the finite differences of the reference.
#include <Kokkos_Core.hpp>
#include <cmath>
#include <cstdio>
#include <kloss/kloss.hpp>
#include <kloss/reference.hpp>

using Matrix = Kokkos::View<float**, Kokkos::LayoutRight>;
using Vector = Kokkos::View<float*>;

constexpr float clip = 0.2F;
constexpr float bonus = 0.01F;
/// As many as memory allows: a few thousand in real training.
constexpr int block_rows = 3;

struct Head {
  Matrix hidden;
  Matrix weight;
};

/// Writes the hidden gradient, and adds to the weight's, for the mean over rows of
/// -min(r A, clip(r) A) - bonus * entropy, where r = exp(log_prob - old_log_prob).
void policy_gradient(kloss::Context& context, const Head& head, const Kokkos::View<int*>& actions,
                     const Vector& old_log_prob, const Vector& advantage, const Head& gradient) {
  // docs: begin
  const int rows = head.hidden.extent_int(0);
  const Matrix kept("kept", block_rows, (head.weight.extent(0) + 7) / 8 * 8);
  const Matrix saved("saved", block_rows, kloss::saved_width);
  const Vector log_prob("log_prob", rows);
  const Vector d_log_prob("d_log_prob", rows);
  const Vector d_entropy("d_entropy", rows);

  for (int first = 0; first < rows; first += block_rows) {
    const std::pair block{first, std::min(first + block_rows, rows)};
    const std::pair count{0, block.second - first};
    const auto part = [&](const auto& vector) { return Kokkos::subview(vector, block); };
    const auto rows_of = [](const Matrix& matrix, std::pair<int, int> range) {
      return Kokkos::subview(matrix, range, Kokkos::ALL);
    };
    const kloss::Linear layer{
        .hidden = rows_of(head.hidden, block), .weight = head.weight, .kept = rows_of(kept, count)};
    const kloss::Targets targets{.labels = part(actions)};

    kloss::forward(context, layer, targets, {}, {.rows = {.log_prob = part(log_prob)}},
                   rows_of(saved, count));
    Kokkos::parallel_for(
        Kokkos::RangePolicy<>(first, block.second), KOKKOS_LAMBDA(int i) {
          const float ratio = expf(log_prob(i) - old_log_prob(i));
          const bool clipped = advantage(i) > 0 ? ratio > 1 + clip : ratio < 1 - clip;
          d_log_prob(i) = clipped ? 0 : -ratio * advantage(i) / static_cast<float>(rows);
          d_entropy(i) = -bonus / static_cast<float>(rows);
        });
    kloss::backward(context, layer, targets, {}, rows_of(saved, count),
                    {.rows = {.log_prob = part(d_log_prob), .entropy = part(d_entropy)}},
                    kloss::LinearGradient{.hidden = rows_of(gradient.hidden, block),
                                          .weight = kloss::add_to(gradient.weight)});
  }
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
  policy_gradient(context, head, filled(Kokkos::View<int*>("actions", 4), *rollout.labels),
                  filled(Vector("old", 4), old_log_probs),
                  filled(Vector("advantage", 4), advantages), gradient);
  const int wrong = misses(gradient.hidden, &reference::Linear::hidden) +
                    misses(gradient.weight, &reference::Linear::weight);
  return wrong == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
