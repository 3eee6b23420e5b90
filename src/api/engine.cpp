#include "api/engine.hpp"

#include "api/checker.hpp"
#include "sweep/sweeper.hpp"

namespace kloss::detail {

Engine::Engine(std::unique_ptr<Backend> backend)
    : backend_(std::move(backend)),
      state_(backend_->allocate("kloss::state", sizeof(SharedState))),
      workspace_(*backend_) {
  backend_->clear(state(), sizeof(SharedState));
}

Engine& Engine::of(const Context& context) {
  if (!context.engine_) throw std::invalid_argument("kloss: the context has been moved from");
  return *context.engine_;
}

RowMemory Engine::take_row_memory(const Call& call, Arena& arena) const {
  const std::int64_t rows = call.block.rows;
  return {rows, arena.take<RowTask>(rows),
          call.saved != nullptr ? call.saved : arena.take<RowStatistics>(rows),
          arena.take<RowSums>(RowMemory::teams(rows)), state()};
}

void Engine::run(const Request& request) {
  Call call = check_request(request, backend_->memory());
  Block& block = call.block;
  if (block.rows * backend_->schedule().slices(block) > most_rows) {
    Checker(request.verb, backend_->memory())
        .refuse("logits has ", block.rows, " rows of ", block.width,
                " columns, too many for one launch; split the batch");
  }

  const auto lay_out = [&](Arena& arena) {
    return std::pair{take_row_memory(call, arena), Sweeper(*backend_, block, arena)};
  };
  Arena measure;
  lay_out(measure);
  Arena arena(workspace_.reserve(measure.used()));
  const auto [memory, sweeper] = lay_out(arena);
  block.tasks = memory.tasks;
  block.denominators = &state()->denominators;

  backend_->run(call.prepare, memory);
  if (backend_->memory() == Memory::host) report_bad_label(request.verb);
  if (!call.makes_gradient) {
    sweeper.statistics(block, memory.statistics);
  } else if (!call.makes_outputs) {
    sweeper.gradient(block, memory.statistics);
  } else {
    sweeper.both(block, memory.statistics);
  }
  if (call.makes_outputs) backend_->run(call.finish, memory);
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
  Checker(verb, backend_->memory())
      .refuse("targets.labels holds ", bad.label, " in row ", bad.row, "; a label must lie in [0, ",
              bad.vocab_size, ") or equal targets.ignore_index");
}

}  // namespace kloss::detail
