#include "api/engine.hpp"

#include "api/checker.hpp"
#include "api/summary.hpp"

namespace kloss::detail {
namespace {

[[noreturn]] void refuse_label(std::string_view verb, const BadLabel& bad) {
  refuse(verb, "targets.labels holds ", bad.label, " in row ", bad.row,
         "; a label must lie in [0, ", bad.vocab_size, ") or equal targets.ignore_index");
}

}  // namespace

Engine::Engine(std::unique_ptr<Backend> backend, const ContextOptions& options)
    : backend_(std::move(backend)),
      state_(backend_->allocate("kloss::state", sizeof(SharedState))),
      workspace_(*backend_) {
  backend_->clear(state(), sizeof(SharedState));
  if (options.shard) agreement_.emplace(*backend_, options);
}

Engine& Engine::of(const Context& context) {
  if (!context.engine_) throw std::invalid_argument("kloss: the context has been moved from");
  return *context.engine_;
}

void Engine::run(const Request& request) {
  const bool together = agreement_ && agreement_->checks_calls();
  Ready ready = together ? prepare_together(request) : prepare(request);
  if (ready.call.makes_outputs && ready.call.makes_gradient) {
    ready.call.prepare.mailbox = ready.sweeper.mailbox(ready.call.block);
  }
  backend_->run(ready.call.prepare, ready.rows);
  if (backend_->memory() == Memory::host) report_bad_label(request.verb);
  try {
    queue(ready);
  } catch (const BadLabelFound& found) {
    refuse_label(request.verb, found.label);
  }
}

Engine::Ready Engine::prepare(const Request& request) {
  const Call call = check_request(request, backend_->memory(), ranks());
  const Block& block = call.block;
  if (block.rows * backend_->schedule().slices(block) > most_rows) {
    refuse(request.verb, "logits has ", block.rows, " rows of ", block.width,
           " columns, too many for one launch; split the batch");
  }
  Arena measure;
  lay_out(call, measure);
  Arena arena(workspace_.reserve(measure.used()));
  return lay_out(call, arena);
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

Engine::Ready Engine::lay_out(const Call& call, Arena& arena) const {
  const std::int64_t count = call.block.rows;
  const RowMemory rows{count, arena.take<RowTask>(count),
                       call.saved != nullptr ? call.saved : arena.take<RowStatistics>(count),
                       arena.take<RowSums>(RowMemory::teams(count)), state()};
  Communicator* communicator = agreement_ ? &ranks()->communicator : nullptr;
  return {call, rows, Sweeper(*backend_, communicator, call.block, false, arena)};
}

void Engine::queue(Ready& ready) const {
  auto& [call, rows, sweeper] = ready;
  Block& block = call.block;
  block.tasks = rows.tasks;
  block.denominators = &state()->denominators;
  if (!call.makes_gradient) {
    sweeper.statistics(block, rows);
  } else if (!call.makes_outputs) {
    sweeper.gradient(block, rows);
  } else {
    sweeper.both(block, rows);
  }
  if (call.makes_outputs) backend_->run(call.finish, rows);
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
  if (factor.number == 1.0) return;
  backend_->run(
      RescaleJob{values, matrix.extent[0], matrix.extent[1], {scalar, factor.number.value_or(1)}});
}

void Engine::report_bad_label(std::string_view verb) const {
  BadLabel bad{};
  backend_->copy_to_host(&bad, &state()->bad_label, sizeof bad);
  if (!bad.found) return;
  backend_->clear(&state()->bad_label, sizeof bad);
  refuse_label(verb, bad);
}

}  // namespace kloss::detail
