// Uses the C++ API of release 0.1.0, with its structs filled by position as well as by name.
#include <Kokkos_Core.hpp>
#include <cmath>
#include <iostream>
#include <kloss/kloss.hpp>
#include <kloss/reference.hpp>

namespace {

namespace reference = kloss::reference;
using Host = Kokkos::DefaultHostExecutionSpace;
template <class T>
using View = Kokkos::View<T, Kokkos::LayoutRight, Kokkos::HostSpace>;

int failures = 0;

void expect(bool condition, const char* what) {
  if (condition) return;
  std::cerr << "wrong: " << what << '\n';
  ++failures;
}

template <class T>
View<T**> view_of(const reference::Matrix& matrix) {
  View<T**> view("matrix", matrix.rows, matrix.columns);
  for (std::size_t i = 0; i < view.size(); ++i) view.data()[i] = T(float(matrix.values[i]));
  return view;
}

/// A user's own transport, with one rank.
struct Alone final : kloss::Communicator {
  int rank() const override { return 0; }
  int size() const override { return 1; }
  void all_gather(const kloss::Queue& queue, void* /*parts*/, std::size_t bytes) override {
    expect(bytes % 8 == 0 && queue.memory() == kloss::Memory::host && !queue.stream(), "the queue");
    queue.wait();
  }
  void all_reduce(const kloss::Queue& /*queue*/, float* /*values*/, std::size_t) override {}
};

/// And a user's own queue, on which to try such a transport.
struct Idle final : kloss::Queue {
  kloss::Memory memory() const override { return kloss::Memory::host; }
  void* stream() const override { return nullptr; }
  void wait() const override {}
  void copy_to_host(void*, const void*, std::size_t) const override {}
  void copy_from_host(void*, const void*, std::size_t) const override {}
};

void stored(kloss::Context& context, kloss::Divergence kind, reference::Divergence same) {
  const reference::Problem problem{{{1, 2, 0.5}, {-1, 0, 3}},
                                   {{2, 0}},
                                   {{0, 1, 2}, {2, 0, 1}},
                                   false,
                                   {true, true},
                                   {0.5, 2},
                                   {},
                                   -1,
                                   {0.5, 0.25, 0.125, -0.25, 0.75, 1.5},
                                   0.125,
                                   same,
                                   0.25,
                                   2,
                                   {1.25, 4, 0.75},
                                   {0.5, {}, 3},
                                   3,
                                   reference::Reduction::sum,
                                   7,
                                   {3}};
  const reference::Result expected = reference::evaluate(problem);
  const auto logits = view_of<float>(problem.logits);
  const View<int*> labels("labels", 2);
  const View<bool*> mask("mask", 2);
  const View<float*> weights("weights", 2);
  labels(0) = 2;
  mask(0) = mask(1) = true;
  weights(0) = 0.5;
  weights(1) = 2;
  const auto teacher = view_of<kloss::bfloat16>(problem.teacher);
  const kloss::Targets targets{labels, teacher, mask, weights, {}, -1, false};
  const kloss::Objective objective{0.5F,
                                   0.125F,
                                   0.25F,
                                   0.125F,
                                   -0.25F,
                                   0.75F,
                                   kind,
                                   1.5F,
                                   0.25F,
                                   2.0F,
                                   {1.25F, 4.0F, 0.75F},
                                   {0.5F, {}, 3.0F},
                                   3,
                                   kloss::Reduction::sum,
                                   7.0};
  const View<float> loss("loss");
  const View<float> divergence("divergence");
  const View<float*> entropy("entropy", 2);
  const View<std::int64_t*> argmax("argmax", 2);
  const View<int> count("count");
  const View<float**> saved("saved", 2, kloss::saved_width);
  const View<float**> gradient("gradient", 2, 3);

  const kloss::Outputs outputs{
      loss, {.entropy = entropy}, {.divergence = divergence}, argmax, count};
  kloss::forward(context, logits, targets, objective, outputs, saved);
  kloss::backward(context, logits, targets, objective, saved, {1.5, {}}, kloss::add_to(gradient));
  kloss::rescale(context, gradient, 2);
  kloss::forward_backward(context, logits, targets, objective, {.loss = loss}, logits, {.loss = 3});
  context.check();

  expect(reference::matches(expected.loss, loss()), "the loss");
  expect(reference::matches(expected.reduced[reference::divergence], divergence()), "a term");
  expect(reference::matches(expected.rows[reference::entropy][1], entropy(1)), "a row's term");
  expect(argmax(1) == expected.argmax[1] && count() == expected.count, "argmax and count");
  for (int j = 0; j < 3; ++j) {
    expect(reference::matches(expected.gradient(1, j), gradient(1, j)), "backward");
    expect(reference::matches(expected.gradient(1, j), logits(1, j)), "forward_backward");
  }
}

void linear(kloss::Context& context) {
  const reference::Format format = reference::Format::float16;
  const reference::Linear layer{{{1, -2}}, {{1, 0}, {0.5, 1}, {2, 1}}, {}, true, format, format};
  const reference::Problem problem{.teacher = {{1, 2, 1}},
                                   .teacher_is_probabilities = true,
                                   .divergence = reference::Divergence::forward_kl,
                                   .linear = layer};
  const reference::Result expected = reference::evaluate(problem);
  const auto hidden = view_of<kloss::float16>(layer.hidden);
  const auto weight = view_of<kloss::float16>(layer.weight);
  const auto teacher = view_of<float>(problem.teacher);
  const View<float**> d_hidden("d_hidden", 1, 2);
  const View<kloss::float16**> d_weight("d_weight", 3, 2);
  float loss = 0;
  const kloss::Output scalar(&loss, kloss::Type::float32, kloss::Memory::host, 0, {1, 1}, {0, 0});
  const auto step = [&] {
    kloss::forward_backward(context, kloss::Linear{hidden, weight, {}, true},
                            {.teacher = kloss::Probabilities{teacher}, .skip_dropped_rows = true},
                            {.divergence = kloss::Divergence::forward_kl}, {scalar},
                            kloss::LinearGradient{d_hidden, d_weight, {}, false});
  };
  std::vector<char> workspace(context.workspace_bytes(step));
  context.use_workspace(workspace.data(), workspace.size());
  step();
  expect(context.allocated_bytes() == 0, "the allocated bytes");
  context.use_workspace(nullptr, 0);
  expect(reference::matches(expected.loss, loss), "a linear loss");
  expect(reference::matches(expected.hidden_gradient(0, 1), d_hidden(0, 1)), "the hidden gradient");
  expect(reference::matches(expected.weight_gradient(2, 0), float(d_weight(2, 0)), format),
         "the weight's gradient");
  expect(
      reference::round_to(format, 2049) == 2048 && reference::unit_in_last_place(format, 1024) == 1,
      "the reference's rounding");
}

void use(const kloss::ContextOptions& options) {
  kloss::Context first(Host(), options);
  kloss::Context context = std::move(first);
  expect(!context.description().empty(), "the description");
  stored(context, kloss::Divergence::cross_entropy, reference::Divergence::cross_entropy);
  stored(context, kloss::Divergence::forward_kl, reference::Divergence::forward_kl);
  stored(context, kloss::Divergence::reverse_kl, reference::Divergence::reverse_kl);
  stored(context, kloss::Divergence::jsd, reference::Divergence::jsd);
  linear(context);
  try {
    kloss::forward(context, kloss::Input(), {}, {}, {});
    expect(false, "a refusal");
  } catch (const std::invalid_argument&) {
  }
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  const Kokkos::ScopeGuard kokkos(argc, argv);
  Alone alone;
  alone.all_gather(Idle(), nullptr, 0);
  use({});
  use({kloss::Schedule::portable, kloss::Shard{&alone, 0, 3, true}, 1 << 20});
  return failures;
}
