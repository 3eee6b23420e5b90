#include "linear/sparse/long_rows.hpp"

#include "linear/sparse/long_row_jobs.hpp"
#include "linear/stored/gradient_scale.hpp"

namespace kloss::detail {
namespace {

/// The call that adds the long rows' gradients to what is there.
LinearCall adding(LinearCall call, const Matrix& hidden) {
  for (auto* sink : {&call.hidden_gradient, &call.weight_gradient, &call.bias_gradient}) {
    if (*sink) (*sink)->accumulate = true;
  }
  if (call.hidden_gradient) call.hidden_gradient->matrix = hidden;
  call.partial_hidden = true;
  call.skipping.ignored_rows = true;
  call.skipping.idle_rows = false;
  call.function = nullptr;
  return call;
}

}  // namespace

LongRows::LongRows(const HeadSetup& setup, int most_entries, const Matrix& hidden, Arena& arena)
    : call_(adding(setup.call, hidden)),
      setup_{setup.resources, call_, setup.chosen, setup.shape, setup.work, setup.blocking},
      most_entries_(most_entries),
      rows_(setup_, arena),
      tasks_(arena.take<RowTask>(setup.shape.rows)) {
  const Type type = call_.student->weight.type;
  memory_.scratch = setup_.take_scratch(arena, type);
  Arena later = arena;
  if (setup.work.statistics) logits_.emplace(BlockSource::student(setup_, arena));
  if (!setup.work.gradient) return;
  gradient_ = take_block(later, setup.blocking, type);
  memory_.take_rows(setup_, later);
  layer_.emplace(setup_, setup.shape.spec, memory_, later);
  arena.cover(later);
}

RowGroup LongRows::for_each_step(const Block& whole, const RowMemory& memory, bool for_gradient,
                                 const std::function<void(const Step&)>& use) const {
  // The float32 weight sums and the bias sums are read later, so one GEMM must write them even if
  // no row is long.
  const bool writes = for_gradient && (setup_.blocking.wide_weight_gradient || call_.bias_gradient);
  rows_.put_first(IsLongRow{whole, memory, most_entries_, for_gradient, tasks_}, writes);
  RowMemory ordered = memory;
  ordered.tasks = tasks_;
  return rows_.run(ordered, [&](const RowGroup& rows) {
    const auto step = [&](const Range& columns, BlockPlace place) {
      use({whole, rows, columns, place, false});
    };
    for_each_block(whole.columns, setup_.blocking.columns, step);
  });
}

void LongRows::compute_logits(const Block& whole, const RowMemory& memory) const {
  for_each_step(whole, memory, false, [&](const Step& step) {
    if (step.place.first) logits_->start(step.rows);
    Block block = step.rows.block_of(whole, step.columns);
    block.student = logits_->logits(step, memory_.scratch);
    launch(setup_.resources.backend, PickJob{block, whole.chosen.logits});
  });
}

void LongRows::add_gradient(const Block& whole, const RowMemory& memory) const {
  const Backend& backend = setup_.resources.backend;
  const bool scales = gradient_.type == Type::float16;
  if (scales) launch(backend, GradientScaleJob{whole.spec, memory, true});
  const RowGroup all = for_each_step(whole, memory, true, [&](const Step& step) {
    Block block = step.rows.block_of(whole, step.columns);
    block.gradient = gradient_;
    launch(backend, SpreadJob{block, setup_.chosen.gradients(), step.rows.live});
    layer_->add({{gradient_, scales ? &memory.state->unscale : nullptr},
                 step.rows,
                 step.columns,
                 step.place.last});
  });
  layer_->finish(whole, all);
}

}  // namespace kloss::detail
