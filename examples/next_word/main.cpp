// Trains a next-word model on real text, then distils it into a narrower one.
#include <cstdio>
#include <kloss/kloss.hpp>
#include <kloss/reference.hpp>

#include "model.hpp"
#include "ranks.hpp"

namespace demo {
namespace {

namespace reference = kloss::reference;

constexpr int most_words = 4096;
constexpr int lines = 10;
constexpr int steps_per_line = 50;
constexpr float z_weight = 1e-4F;

template <class View>
auto on_host(const View& view) {
  return Kokkos::create_mirror_view_and_copy(Kokkos::HostSpace(), view);
}

reference::Matrix to_reference(const Matrix& matrix) {
  reference::Matrix result(matrix.extent(0), matrix.extent(1));
  std::copy_n(on_host(matrix).data(), matrix.size(), result.values.begin());
  return result;
}

class Trainer {
 public:
  Trainer(const Text& text, const Ranks& ranks)
      : text_(text), context_(Kokkos::DefaultExecutionSpace(), ranks.options(text.vocab_size)) {
    std::printf("Text:     %s, %zu words, a vocabulary of %d\n", text.source.c_str(),
                text.words.size(), text.vocab_size);
    std::printf("Back end: %s, on %d rank%s\n", context_.description().c_str(), ranks.size(),
                ranks.size() > 1 ? "s" : "");
  }

  /// Throws unless the first step's loss and gradient are within the reference's tolerance.
  void check(const Model& model, const Matrix& whole_head) {
    batch_.draw(text_);
    model.embed(batch_);
    label_loss(model);

    const auto labels = on_host(batch_.labels);
    const reference::Result expected = reference::evaluate(
        {.labels = std::vector<std::int64_t>(labels.data(), labels.data() + labels.size()),
         .weights = {1, z_weight},
         .linear = reference::Linear{to_reference(model.hidden), to_reference(whole_head)}});
    const float loss = on_host(loss_)();
    const std::vector<double> gradient = to_reference(model.hidden_gradient).values;
    if (!reference::matches(expected.loss, loss) ||
        !std::equal(gradient.begin(), gradient.end(), expected.hidden_gradient.values.begin(),
                    [](double x, const auto& value) { return reference::matches(value, x); })) {
      throw std::runtime_error("the first step differs from the double-precision reference");
    }
    std::printf(
        "First step: loss %.6f, reference %.6f; all %zu elements of the hidden gradient agree\n",
        loss, expected.loss.exact, gradient.size());
  }

  void train(const Model& model) {
    std::printf("\nTraining, width %zu: cross-entropy and z-loss\n", model.hidden.extent(1));
    repeat(model, [&] { label_loss(model); });
  }

  void distil(const Model& teacher, const Model& student) {
    std::printf("\nDistilling into width %zu: forward KL\n", student.hidden.extent(1));
    repeat(student, [&] {
      teacher.embed(batch_);
      kloss::forward_backward(context_, student.logits(), {.teacher = teacher.logits()},
                              {.divergence = kloss::Divergence::forward_kl}, {.loss = loss_},
                              student.gradient());
    });
  }

 private:
  void label_loss(const Model& model) {
    kloss::forward_backward(context_, model.logits(), {.labels = batch_.labels},
                            {.z_weight = z_weight}, {.loss = loss_}, model.gradient());
  }

  template <class Loss>
  void repeat(const Model& model, Loss loss) {
    for (int line = 1; line <= lines; ++line) {
      const Kokkos::Timer timer;
      double sum = 0;
      for (int step = 0; step < steps_per_line; ++step) {
        batch_.draw(text_);
        model.embed(batch_);
        loss();
        model.learn(batch_);
        sum += on_host(loss_)();
      }
      std::printf("  step %4d   loss %7.4f   %7.0f tokens/s\n", line * steps_per_line,
                  sum / steps_per_line, steps_per_line * batch_size / timer.seconds());
      std::fflush(stdout);
    }
  }

  const Text& text_;
  kloss::Context context_;
  Batch batch_;
  Kokkos::View<float> loss_{"loss"};
};

void run(const Ranks& ranks, const char* path) {
  const Text text = read_text(path, most_words);
  const kloss::Shard share = ranks.share(text.vocab_size);
  Trainer trainer(text, ranks);
  const Model model(text.vocab_size, 64, share);
  trainer.check(model, Model(text.vocab_size, 64, {.width = text.vocab_size}).head.value);
  trainer.train(model);
  trainer.distil(model, Model(text.vocab_size, 16, share));
}

}  // namespace
}  // namespace demo

int main(int argc, char** argv) try {
  const int first = argc > 1 && argv[1] == std::string_view("--mpi") ? 2 : 1;
  const demo::Ranks ranks(first == 2);
  // Every rank computes the same losses, so one speaks for all.
  if (ranks.rank() > 0 && std::freopen("/dev/null", "w", stdout) == nullptr) return 1;
  const Kokkos::ScopeGuard kokkos(argc, argv);
  if (argc > first + 1 || (argc > first && argv[first][0] == '-')) {
    throw std::runtime_error("usage: next_word [--mpi] [TEXT_FILE]");
  }
  demo::run(ranks, argc > first ? argv[first] : DEFAULT_TEXT);
} catch (const std::exception& error) {
  std::fprintf(stderr, "next_word: %s\n", error.what());
  return 1;
}
