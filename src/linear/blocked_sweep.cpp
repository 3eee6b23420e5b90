#include "linear/blocked_sweep.hpp"

#include "linear/gradient_scale.hpp"

namespace kloss::detail {
namespace {

/// Whether a row's factors alone bound its gradient, whatever its logits are.
bool is_bounded_by_factors(const LinearCall& call, const ChosenSteps& chosen,
                           const LossSpec& spec) {
  return !call.entropy_gradient && !call.z_loss_gradient && !chosen.has_ids() &&
         spec.divergence != Divergence::reverse_kl &&
         !(spec.smoothed && spec.class_weights != nullptr);
}

}  // namespace

BlockedSweep::BlockedSweep(const Resources& resources, const LinearCall& call,
                           const ChosenSteps& chosen, const Block& shape, Work work,
                           const Blocking& blocking, Arena& arena)
    : resources_(resources),
      call_(call),
      work_(work),
      blocking_(blocking),
      scales_(work.gradient && call.student && call.student->weight.type == Type::float16),
      needs_statistics_(
          call.function != nullptr ||
          (scales_ && !(work.statistics && is_bounded_by_factors(call, chosen, shape.spec)))),
      loop_(resources.backend, call, chosen, work, shape.rows, blocking.rows, arena),
      student_(resources, call.student, shape.student, call.skip_dropped_rows,
               call.weight_gradient.has_value(), !work.statistics, blocking, arena),
      teacher_(resources, call.teacher, shape.teacher,
               call.skip_dropped_rows && shape.spec.has_teacher(), false, false, blocking, arena),
      chosen_(chosen),
      sweeper_(resources.kernels,
               Merger(resources.backend, resources.communicator, largest_block(shape),
                      work.statistics && blocking.columns < shape.columns, arena),
               chosen, largest_block(shape), arena),
      gradient_(student_.buffer()),
      scratch_(take_scratch(arena, resources.gemm, blocking, gradient_.type)) {
  if (!work.gradient || !call.student) return;
  const bool sums = LayerGradient::sums_by_group(resources, call);
  layer_.emplace(resources, call, shape, blocking,
                 arena.take<float>(sums ? blocking.rows * call.student->features : 0), arena);

  // The GEMMs take the gradient in the weight's type.
  const Type type = call.student->weight.type;
  if (type == gradient_.type) return;
  const Block largest = largest_block(shape);
  const bool in_one_pass =
      work.statistics && !needs_statistics_ && blocking.columns >= shape.columns;
  // A 16-bit gradient can overwrite the first half of each float32 row, if the whole row is read
  // before any of it is written, or if the logits are in `kept` and not here.
  if (call.student->kept || resources.kernels.slices(largest) == 1 ||
      (in_one_pass && sweeper_.reads_once(largest))) {
    gradient_ = {gradient_.data, 2 * gradient_.pitch, type};
  } else {
    gradient_ = take_block(arena, blocking, type);
  }
}

Block BlockedSweep::largest_block(const Block& shape) const {
  const auto columns = static_cast<int>(blocking_.columns);
  return {.spec = shape.spec,
          .student = student_.buffer(),
          .teacher = teacher_.buffer(),
          .rows = blocking_.rows,
          .columns = columns,
          .width = columns};
}

void BlockedSweep::run(const Block& whole, const RowMemory& memory) const {
  const RowLoop::Split split = loop_.run(whole, memory, [&](const RowGroup& rows) {
    student_.start(rows);
    teacher_.start(rows);
    whole.columns <= blocking_.columns ? sweep_in_one_block(whole, rows)
                                       : sweep_in_several_blocks(whole, rows);
  });
  if (layer_) return layer_->finish(whole, split);
  if (!work_.gradient || whole.accumulate) return;
  // The student's logits are stored. Their skipped rows and padding columns need zeros.
  launch(resources_.backend,
         CopyJob::fill(split.skipped.of(whole.gradient), split.skipped.count(), whole.columns, 0));
  launch(resources_.backend, CopyJob::fill({whole.gradient.from(0, whole.columns)}, whole.rows,
                                           whole.width - whole.columns, 0));
}

void BlockedSweep::sweep_in_one_block(const Block& whole, const RowGroup& rows) const {
  const Range columns{0, whole.columns};
  const Block block = materialize(whole, rows, columns);
  if (needs_statistics_) {
    sweeper_.before_gradient(block, rows.memory, work_);
    prepare_gradient(whole, rows);
    sweeper_.gradient(block, rows.memory);
  } else {
    prepare_gradient(whole, rows);
    const Mailbox mailbox = sweeper_.mailbox(block, work_);
    resources_.backend.fill(mailbox.words, mailbox.count * sizeof blank_word, blank_word & 0xff);
    sweeper_.run(block, rows.memory, work_);
  }
  if (work_.gradient) deliver_gradient(whole, block, rows, columns, true);
}

void BlockedSweep::sweep_in_several_blocks(const Block& whole, const RowGroup& rows) const {
  const auto with_each_block = [&](auto use) {
    for_each_block(whole.columns, blocking_.columns, [&](const Range& columns, BlockPlace place) {
      use(materialize(whole, rows, columns), columns, place);
    });
  };
  const auto round = [&](Pass::Kind kind) {
    with_each_block([&](const Block& block, const Range& /*columns*/, BlockPlace place) {
      sweeper_.round(block, kind, rows.memory, place);
    });
  };
  work_.statistics ? round(Pass::first_round)
                   : chosen_.compute_terms(rows.block_of(whole, {}), rows.memory);
  if (work_.statistics && whole.spec.second_round) round(Pass::second_round);
  if (!work_.gradient) return;
  prepare_gradient(whole, rows);
  with_each_block([&](const Block& block, const Range& columns, BlockPlace place) {
    sweeper_.gradient(block, rows.memory);
    deliver_gradient(whole, block, rows, columns, place.last);
  });
}

Block BlockedSweep::materialize(const Block& whole, const RowGroup& rows,
                                const Range& columns) const {
  Block block = rows.block_of(whole, columns);
  block.student = student_.logits(rows, columns, scratch_);
  if (whole.spec.has_teacher()) block.teacher = teacher_.logits(rows, columns, scratch_);
  if (call_.student || rows.order != nullptr) {
    block.gradient = gradient_;
    block.accumulate = false;
  } else if (work_.gradient) {
    block.gradient = whole.gradient.from(rows.first, columns.first);
  }
  return block;
}

void BlockedSweep::prepare_gradient(const Block& whole, const RowGroup& rows) const {
  if (call_.function != nullptr) call_.function->run(rows.memory, rows.callers_rows);
  if (scales_)
    launch(resources_.backend, GradientScaleJob{whole.spec, rows.memory, needs_statistics_});
}

void BlockedSweep::deliver_gradient(const Block& whole, const Block& block, const RowGroup& rows,
                                    const Range& columns, bool last) const {
  if (layer_) {
    layer_->add({rows, columns, last, block.gradient, student_.hidden(),
                 scales_ ? &rows.memory.state->unscale : nullptr},
                scratch_);
  } else if (rows.order != nullptr) {
    launch(resources_.backend, CopyJob{.source = {block.gradient},
                                       .target = rows.of(whole.gradient.from(0, columns.first)),
                                       .rows = rows.count(),
                                       .columns = columns.count,
                                       .accumulate = whole.accumulate});
  }
}

}  // namespace kloss::detail
