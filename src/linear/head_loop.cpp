#include "linear/head_loop.hpp"

namespace kloss::detail {
namespace {

std::unique_ptr<StoredForm> make_form(const HeadSetup& setup, Arena& arena) {
  switch (setup.blocking.form) {
    case Form::logits: return make_logit_form(setup, arena);
    case Form::exponentials: return make_exponential_form(setup, arena);
    case Form::distances: return make_distance_form(setup, arena);
  }
  unreachable();
}

}  // namespace

HeadLoop::HeadLoop(const HeadSetup& setup, Arena& arena)
    : setup_(setup), rows_(setup, arena), form_(make_form(setup, arena)) {
  if (!setup.work.gradient || !setup.call.student) return;
  layer_.emplace(setup, form_->statistics_spec(), form_->gradient_memory(), arena);
}

void HeadLoop::start(PrepareJob& prepare) const {
  rows_.put_first(IsNotIgnored{prepare}, true);
  prepare.order = rows_.order();
}

void HeadLoop::run(const Block& whole, const RowMemory& memory) const {
  const Work& work = setup_.work;
  const RowGroup all = rows_.run(memory, [&](const RowGroup& rows) {
    form_->start(whole, rows);
    const bool has_rounds = work.statistics && !form_->reduces_with_gradient(whole);
    if (has_rounds) run_rounds(whole, rows);
    if (!work.statistics) setup_.chosen.compute_terms(rows.block_of(whole, {}), rows.memory);
    if (work.gradient) run_gradient(whole, rows, has_rounds);
  });
  if (layer_) {
    layer_->finish(whole, all);
  } else if (work.gradient && !whole.accumulate) {
    // The student's logits are stored, and their padding columns need zeros.
    launch(setup_.resources.backend, CopyJob::zeros({whole.gradient.from(0, whole.columns)},
                                                    whole.rows, whole.width - whole.columns));
  }
}

void HeadLoop::run_rounds(const Block& whole, const RowGroup& rows) const {
  const int rounds = whole.spec.second_round ? 2 : 1;
  for (int round = 0; round < rounds; ++round) {
    // Passes alternate in direction, so each starts with the block that the one before left. The
    // gradient needs rising columns. So does the first round of a top-k, which has no gradient.
    const bool backwards = (setup_.work.gradient ? rounds - round : round) % 2 == 1;
    const auto reduce = [&](const Range& columns, BlockPlace place) {
      form_->round({whole, rows, columns, place, round > 0 && place.first},
                   round == 0 ? Pass::first_round : Pass::second_round);
    };
    for_each_block(whole.columns, setup_.blocking.columns, reduce, backwards);
  }
}

void HeadLoop::run_gradient(const Block& whole, const RowGroup& rows, bool after_rounds) const {
  const RowFunction* const function = setup_.call.function;
  const bool entropy_gradient = function != nullptr
                                    ? function->run(rows.memory, {rows.first, rows.count()})
                                    : setup_.call.entropy_gradient;
  const auto add = [&](const Range& columns, BlockPlace place) {
    const Step step{whole, rows, columns, place, after_rounds && place.first};
    const GradientValues values = form_->gradient(step, entropy_gradient);
    if (layer_) layer_->add({values, rows, columns, place.last});
  };
  for_each_block(whole.columns, setup_.blocking.columns, add);
}

}  // namespace kloss::detail
