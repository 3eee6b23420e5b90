#include "kloss/kloss.hpp"

#include "api/engine.hpp"

namespace kloss {

using detail::Engine;

Context::Context(const std::any& space, const char* name, const ContextOptions& options)
    : engine_(std::make_unique<Engine>(space, name, options)) {}
Context::Context(Context&& other) noexcept = default;
Context& Context::operator=(Context&& other) noexcept = default;
Context::~Context() = default;

// NOLINTNEXTLINE(readability-make-member-function-const): it clears what it reports
void Context::check() { Engine::of(*this).report_bad_label("Context::check"); }

std::string Context::description() const { return Engine::of(*this).backend().description(); }

std::size_t Context::allocated_bytes() const {
  return Engine::of(*this).workspace().allocated_bytes();
}

std::size_t Context::workspace_bytes(const std::function<void()>& calls) const {
  return Engine::of(*this).rehearse(calls);
}

// NOLINTNEXTLINE(readability-make-member-function-const): it changes later calls
void Context::use_workspace(void* memory, std::size_t bytes) {
  Engine::of(*this).workspace().borrow(memory, bytes);
}

void forward_backward(Context& context, const Logits& logits, const Targets& targets,
                      const Objective& objective, const Outputs& outputs, const Gradient& gradient,
                      const Upstream& upstream) {
  Engine::of(context).run(
      {"forward_backward", logits, targets, objective, &outputs, &gradient, &upstream});
}

void forward(Context& context, const Logits& logits, const Targets& targets,
             const Objective& objective, const Outputs& outputs, const Output& saved) {
  Engine::of(context).run(
      {"forward", logits, targets, objective, &outputs, nullptr, nullptr, &saved});
}

void backward(Context& context, const Logits& logits, const Targets& targets,
              const Objective& objective, const Input& saved, const Upstream& upstream,
              const Gradient& gradient) {
  Engine::of(context).run(
      {"backward", logits, targets, objective, nullptr, &gradient, &upstream, nullptr, &saved});
}

void rescale(Context& context, const Output& gradient, const Factor& factor) {
  Engine::of(context).rescale(gradient, factor);
}

}  // namespace kloss
