// Trains a next-word model on real text, then distils it into a narrower one.
#include <cstdio>
#include <kloss/kloss.hpp>
#include <kloss/reference.hpp>

#include "model.hpp"

namespace demo {
namespace {

namespace reference = kloss::reference;

constexpr int most_words = 4096;
constexpr int steps = 500;
constexpr int steps_per_line = 50;
constexpr float z_weight = 1e-4F;

template <class View>
auto on_host(const View& view) {
  return Kokkos::create_mirror_view_and_copy(Kokkos::HostSpace(), view);
}

reference::Matrix to_reference(const Matrix& matrix) {
  reference::Matrix result(matrix.extent(0), matrix.extent(1));
  const auto host = on_host(matrix);
  std::copy_n(host.data(), host.size(), result.values.begin());
  return result;
}

class Trainer {
 public:
  explicit Trainer(const Text& text) : text_(text) {
    std::printf("Text:     %s, %zu words, a vocabulary of %d\nBack end: %s\n", text.source.c_str(),
                text.words.size(), text.vocab_size, context_.description().c_str());
  }

  /// Throws unless the first step's loss and gradient are within the reference's tolerance.
  void check(const Model& model) {
    batch_.draw(text_);
    model.predict(batch_);
    const auto labels = on_host(batch_.labels);
    reference::Problem problem{to_reference(model.logits)};
    problem.labels.emplace(labels.data(), labels.data() + labels.size());
    problem.weights[reference::z_loss] = z_weight;
    const reference::Result expected = reference::evaluate(problem);

    label_loss(model);
    const float loss = on_host(loss_)();
    const std::vector<double> gradient = to_reference(model.logits).values;
    if (!reference::matches(expected.loss, loss) ||
        !std::equal(gradient.begin(), gradient.end(), expected.gradient.values.begin(),
                    [](double x, const auto& value) { return reference::matches(value, x); })) {
      throw std::runtime_error("the first step differs from the double-precision reference");
    }
    std::printf("First step: loss %.6f, reference %.6f; all %zu gradient elements agree\n", loss,
                expected.loss.exact, gradient.size());
  }

  void train(const Model& model) {
    std::printf("\nTraining, width %zu: cross-entropy and z-loss\n", model.hidden.extent(1));
    repeat(model, [&] { label_loss(model); });
  }

  void distil(const Model& teacher, const Model& student) {
    std::printf("\nDistilling into width %zu: forward KL\n", student.hidden.extent(1));
    repeat(student, [&] {
      teacher.predict(batch_);
      kloss::forward_backward(context_, student.logits, {.teacher = teacher.logits},
                              {.divergence = kloss::Divergence::forward_kl}, {.loss = loss_},
                              student.logits);
    });
  }

 private:
  void label_loss(const Model& model) {
    kloss::forward_backward(context_, model.logits, {.labels = batch_.labels},
                            {.z_weight = z_weight}, {.loss = loss_}, model.logits);
  }

  template <class Loss>
  void repeat(const Model& model, Loss loss) {
    Kokkos::Timer timer;
    double sum = 0;
    for (int step = 1; step <= steps; ++step) {
      batch_.draw(text_);
      model.predict(batch_);
      loss();
      model.learn(batch_);
      sum += on_host(loss_)();
      if (step % steps_per_line != 0) continue;
      std::printf("  step %4d   loss %7.4f   %7.0f tokens/s\n", step, sum / steps_per_line,
                  steps_per_line * batch_size / timer.seconds());
      std::fflush(stdout);
      sum = 0;
      timer.reset();
    }
  }

  const Text& text_;
  kloss::Context context_{Kokkos::DefaultExecutionSpace()};
  Batch batch_;
  Kokkos::View<float> loss_{"loss"};
};

}  // namespace
}  // namespace demo

int main(int argc, char** argv) try {
  const Kokkos::ScopeGuard kokkos(argc, argv);
  if (argc > 2 || (argc == 2 && argv[1][0] == '-')) throw std::runtime_error("usage: [TEXT_FILE]");
  const demo::Text text = demo::read_text(argc > 1 ? argv[1] : DEFAULT_TEXT, demo::most_words);
  demo::Trainer trainer(text);
  const demo::Model model(text.vocab_size, 64);
  trainer.check(model);
  trainer.train(model);
  trainer.distil(model, demo::Model(text.vocab_size, 16));
} catch (const std::exception& error) {
  std::fprintf(stderr, "next_word: %s\n", error.what());
  return 1;
}
