#include "kloss/kloss.hpp"

#include "api/engine.hpp"

namespace kloss {

using detail::Engine;
using detail::Request;
using detail::Verb;

namespace {

void set_source(detail::Source& source, const Input& values) { source.values = values; }
void set_source(detail::Source& source, const Probabilities& given) {
  source = {given.values, {}, true};
}
void set_source(detail::Source& source, const Linear& layer) { source.layer = layer; }

void run(Context& context, Verb verb, const Logits& logits, const Targets& targets,
         const Objective& objective, const Outputs& outputs, const Input& saved,
         const Upstream& upstream, const Gradient& gradient, const TokenFunction& function = {}) {
  Engine::of(context).run(verb, [&](Request& request) {
    request = {verb,
               {},
               {},
               targets,
               objective,
               outputs,
               {const_cast<void*>(saved.data), saved.type, saved.memory, saved.rank, saved.extent,
                saved.stride},
               upstream};
    request.function = function;
    std::visit([&](const auto& given) { set_source(request.logits, given); }, logits);
    std::visit([&](const auto& given) { set_source(request.teacher, given); }, targets.teacher);
    const auto* layer = std::get_if<LinearGradient>(&gradient);
    if (verb != Verb::forward && (layer != nullptr) != std::holds_alternative<Linear>(logits)) {
      detail::refuse(
          name_of(verb),
          layer != nullptr
              ? "gradient is a LinearGradient; the gradient of stored logits is one array"
              : "gradient is one array; the gradient of a Linear is a LinearGradient");
    }
    if (layer != nullptr) {
      request.layer_gradient = *layer;
    } else {
      request.gradient = std::get<Destination>(gradient);
    }
  });
}

}  // namespace

int version() { return KLOSS_VERSION; }

Context::Context(const std::any& space, const char* name, const ContextOptions& options)
    : engine_(std::make_unique<Engine>(space, name, options)) {}
Context::Context(Context&& other) noexcept = default;
Context& Context::operator=(Context&& other) noexcept = default;
Context::~Context() = default;

// NOLINTNEXTLINE(readability-make-member-function-const): it clears what it reports
void Context::check() { Engine::of(*this).check(); }

std::string Context::description() const { return Engine::of(*this).description(); }

std::size_t Context::allocated_bytes() const { return Engine::of(*this).allocated_bytes(); }

std::size_t Context::workspace_bytes(const std::function<void()>& calls) const {
  return Engine::of(*this).dry_run(calls);
}

// NOLINTNEXTLINE(readability-make-member-function-const): it changes later calls
void Context::use_workspace(void* memory, std::size_t bytes) {
  Engine::of(*this).use_workspace(memory, bytes);
}

void forward_backward(Context& context, const Logits& logits, const Targets& targets,
                      const Objective& objective, const Outputs& outputs, const Gradient& gradient,
                      const Upstream& upstream) {
  run(context, Verb::forward_backward, logits, targets, objective, outputs, {}, upstream, gradient);
}

void forward(Context& context, const Logits& logits, const Targets& targets,
             const Objective& objective, const Outputs& outputs, const Output& saved) {
  run(context, Verb::forward, logits, targets, objective, outputs, saved, {}, {});
}

void backward(Context& context, const Logits& logits, const Targets& targets,
              const Objective& objective, const Input& saved, const Upstream& upstream,
              const Gradient& gradient) {
  run(context, Verb::backward, logits, targets, objective, {}, saved, upstream, gradient);
}

void token_loss(Context& context, const Logits& logits, const Targets& targets,
                const Objective& objective, const Outputs& outputs, const Gradient& gradient,
                const TokenFunction& function, const Factor& upstream) {
  run(context, Verb::token_loss, logits, targets, objective, outputs, {}, {.loss = upstream},
      gradient, function);
}

void rescale(Context& context, const Output& gradient, const Factor& factor) {
  Engine::of(context).rescale(gradient, factor);
}

}  // namespace kloss
