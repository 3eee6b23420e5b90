#include "api/engine.hpp"

#include <utility>

#include "api/checker.hpp"
#include "api/summary.hpp"

namespace kloss::detail {
namespace {

[[noreturn]] void refuse_label(std::string_view verb, const BadLabel& bad) {
  refuse(verb, "targets.labels holds ", bad.label, " in row ", bad.row,
         "; a label must lie in [0, ", bad.vocab_size, ") or equal targets.ignore_index");
}

}  // namespace

Engine::Engine(const std::any& space, const char* name, const ContextOptions& options)
    : backend_(make_backend(space, name, options.schedule)),
      gemm_(make_gemm(space, *backend_)),
      state_(backend_->allocate("kloss::state", sizeof(SharedState))),
      workspace_(*backend_),
      budget_(options.workspace_budget) {
  backend_->fill(state(), sizeof(SharedState), 0);
  if (options.shard) agreement_.emplace(*backend_, options);
}

Engine& Engine::of(const Context& context) {
  if (!context.engine_) throw std::invalid_argument("kloss: the context has been moved from");
  return *context.engine_;
}

void Engine::run(const Request& request) {
  if (rehearsed_bytes_) {
    const Call call = check(request);
    if (call.linear) gemm_->start();
    rehearsed_bytes_ = std::max(*rehearsed_bytes_, lay_out(request.verb, call).bytes());
    return;
  }
  const bool together = agreement_ && agreement_->checks_calls();
  Ready ready = together ? prepare_together(request) : prepare(request);
  try {
    queue(request.verb, ready);
  } catch (const BadLabelFound& found) {
    refuse_label(request.verb, found.label);
  }
}

std::size_t Engine::rehearse(const std::function<void()>& calls) {
  const std::optional<std::size_t> outer = std::exchange(rehearsed_bytes_, 0);
  try {
    calls();
  } catch (...) {
    rehearsed_bytes_ = outer;
    throw;
  }
  return *std::exchange(rehearsed_bytes_, outer);
}

Call Engine::check(const Request& request) const {
  return check_request(request, backend_->memory(), ranks());
}

CallLayout Engine::lay_out(std::string_view verb, const Call& call) const {
  const Tools tools{*backend_, *gemm_, agreement_ ? &ranks()->communicator : nullptr};
  return {verb, call, tools, ranks(), budget_};
}

Engine::Ready Engine::prepare(const Request& request) {
  const Call call = check(request);
  const CallLayout layout = lay_out(request.verb, call);
  if (call.linear) gemm_->start();
  return {call, layout.place(workspace_.reserve(layout.bytes()), state())};
}

Engine::Ready Engine::prepare_together(const Request& request) {
  std::optional<Ready> ready;
  std::string error;
  try {
    ready.emplace(prepare(request));
  } catch (const std::exception& failure) {
    error = failure.what();
  }
  agreement_->compare(request.verb, error, summarise(request));
  return *ready;
}

void Engine::queue(std::string_view verb, Ready& ready) const {
  Call& call = ready.call;
  const RowMemory& rows = ready.parts.rows;
  const auto* sweeper = std::get_if<Sweeper>(&ready.parts.sweep);
  call.block.tasks = rows.tasks;
  call.block.denominators = &state()->denominators;
  if (sweeper != nullptr) call.prepare.mailbox = sweeper->mailbox(call.block, call.work);

  backend_->run(call.prepare, rows);
  if (backend_->memory() == Memory::host) report_bad_label(verb);
  if (sweeper != nullptr) {
    sweeper->run(call.block, rows, call.work);
  } else {
    std::get<BlockedSweep>(ready.parts.sweep).run(call.block, rows);
  }
  if (call.work.statistics) backend_->run(call.finish, rows);
}

void Engine::rescale(const Output& gradient, const Factor& factor) const {
  Checker checker("rescale", backend_->memory());
  // A vector, such as a bias's gradient, is one row.
  Output matrix = gradient;
  if (gradient.rank == 1) {
    matrix = {gradient.data,           gradient.type,          gradient.memory, 2,
              {1, gradient.extent[0]}, {0, gradient.stride[0]}};
  }
  const Matrix values = checker.matrix({"gradient", matrix}, logit_types);
  if (!factor) checker.refuse("factor is missing");
  const Vector scalar = checker.scalar({"factor", factor.array}, float_type);
  checker.expect_no_overlap();
  if (factor.number == 1.0 || rehearsed_bytes_) return;
  backend_->run(CopyJob{
      {values}, {values}, matrix.extent[0], matrix.extent[1], {scalar, factor.number.value_or(1)}});
}

void Engine::report_bad_label(std::string_view verb) const {
  BadLabel bad{};
  backend_->copy_to_host(&bad, &state()->bad_label, sizeof bad);
  if (!bad.found) return;
  backend_->fill(&state()->bad_label, sizeof bad, 0);
  refuse_label(verb, bad);
}

}  // namespace kloss::detail
