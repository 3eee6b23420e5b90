#include "linear/blocked_sweep.hpp"

namespace kloss::detail {

namespace {

/// Whether a row's factors bound the gradient of its label and its divergence, whatever its logits.
bool is_bounded_by_factors(const LossSpec& spec) {
  return spec.divergence != Divergence::reverse_kl &&
         !(spec.smoothed && spec.class_weights != nullptr);
}

}  // namespace

BlockedSweep::BlockedSweep(const Tools& tools, const LinearCall& call, const Chooser& chooser,
                           const Block& shape, Work work, const Blocking& blocking, Arena& arena)
    : tools_(tools),
      call_(call),
      work_(work),
      blocking_(blocking),
      scales_(work.gradient && call.student && call.student->weight.type == Type::float16),
      scale_needs_statistics_(scales_ &&
                              (!work.statistics || call.entropy_gradient || call.z_loss_gradient ||
                               chooser.has_ids() || !is_bounded_by_factors(shape.spec))),
      order_(tools.backend, call.skip_dropped_rows, shape.rows, arena),
      student_(tools, call.student, shape.student, call.skip_dropped_rows,
               call.weight_gradient.has_value(), !work.statistics, blocking, arena),
      teacher_(tools, call.teacher, shape.teacher,
               call.skip_dropped_rows && shape.spec.has_teacher(), false, false, blocking, arena),
      chooser_(chooser),
      sweeper_(tools.backend, tools.communicator, chooser, largest_block(shape),
               work.statistics && blocking.columns < shape.columns, arena),
      gradient_(student_.tile()) {
  scratch_ = take_scratch(arena, tools.gemm, blocking, student_.tile().type);
  if (!work.gradient || !call.student) return;
  const bool sums = LayerGradient::sums_by_group(tools, call);
  layer_.emplace(tools, call, shape, blocking,
                 arena.take<float>(sums ? blocking.rows * call.student->features : 0), arena);

  // The GEMMs take the gradient in the weight's type.
  const Type type = call.student->weight.type;
  if (type == gradient_.type) return;
  const Block largest = largest_block(shape);
  const bool in_one_pass =
      work.statistics && !scale_needs_statistics_ && blocking.columns >= shape.columns;
  // It fits in the first half of each row of logits, if all of that row is read before it is
  // written, or if the logits are kept elsewhere.
  if (call.student->kept || tools.backend.schedule().slices(largest) == 1 ||
      (in_one_pass && sweeper_.reads_once(largest))) {
    gradient_ = {gradient_.data, 2 * gradient_.pitch, type};
  } else {
    gradient_ = take_tile(arena, blocking, type);
  }
}

Block BlockedSweep::largest_block(const Block& shape) const {
  const auto columns = static_cast<int>(blocking_.columns);
  return {.spec = shape.spec,
          .student = student_.tile(),
          .teacher = teacher_.tile(),
          .rows = blocking_.rows,
          .columns = columns,
          .width = columns};
}

void BlockedSweep::run(const Block& whole, const RowMemory& memory) const {
  const RowOrder::Groups groups = order_.arrange(memory, !work_.statistics);
  for_each_group(groups.kept, blocking_.rows, [&](const RowGroup& rows) {
    student_.start(rows);
    teacher_.start(rows);
    if (whole.columns <= blocking_.columns) {
      sweep_in_one_block(whole, rows);
    } else {
      sweep_in_several_blocks(whole, rows);
    }
  });
  if (work_.statistics) {
    chooser_.weigh(groups.left_out.block_of(whole, {}), groups.left_out.memory);
    order_.restore(memory);
  }
  if (layer_) {
    layer_->finish(whole, groups);
  } else if (work_.gradient) {
    finish_stored_gradient(whole, groups.left_out);
  }
}

void BlockedSweep::sweep_in_one_block(const Block& whole, const RowGroup& rows) const {
  const Range columns{0, whole.columns};
  const Block block = make_block(whole, rows, columns);
  if (scale_needs_statistics_) {
    work_.statistics ? sweeper_.statistics(block, rows.memory) : chooser_.weigh(block, rows.memory);
    choose_scale(whole, rows);
    sweeper_.gradient(block, rows.memory);
  } else {
    if (scales_) choose_scale(whole, rows);
    const Mailbox mailbox = sweeper_.mailbox(block, work_);
    tools_.backend.fill(mailbox.words, mailbox.count * sizeof blank_word, blank_word & 0xff);
    sweeper_.run(block, rows.memory, work_);
  }
  if (work_.gradient) pass_on(whole, block, rows, columns, true);
}

void BlockedSweep::sweep_in_several_blocks(const Block& whole, const RowGroup& rows) const {
  const auto with_each_block = [&](auto use) {
    for_each_block(whole.columns, blocking_.columns, [&](const Range& columns, BlockPlace place) {
      use(make_block(whole, rows, columns), columns, place);
    });
  };
  const auto round = [&](Pass::Kind kind) {
    with_each_block([&](const Block& block, const Range& /*columns*/, BlockPlace place) {
      sweeper_.round(block, kind, rows.memory, place);
    });
  };
  work_.statistics ? round(Pass::first_round)
                   : chooser_.weigh(rows.block_of(whole, {}), rows.memory);
  if (work_.statistics && whole.spec.second_round) round(Pass::second_round);
  if (!work_.gradient) return;
  if (scales_) choose_scale(whole, rows);
  with_each_block([&](const Block& block, const Range& columns, BlockPlace place) {
    sweeper_.gradient(block, rows.memory);
    pass_on(whole, block, rows, columns, place.last);
  });
}

Block BlockedSweep::make_block(const Block& whole, const RowGroup& rows,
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

void BlockedSweep::choose_scale(const Block& whole, const RowGroup& rows) const {
  tools_.backend.run(ScaleJob{whole.spec, rows.memory, !scale_needs_statistics_});
}

/// Takes a block's gradient to where the caller wants it.
void BlockedSweep::pass_on(const Block& whole, const Block& block, const RowGroup& rows,
                           const Range& columns, bool last) const {
  if (layer_) {
    layer_->add({rows, columns, last, block.gradient, student_.hidden(),
                 scales_ ? &rows.memory.state->unscale : nullptr},
                scratch_);
  } else if (rows.order != nullptr) {
    tools_.backend.run(CopyJob{{block.gradient},
                               rows.of(whole.gradient.from(0, columns.first)),
                               rows.count(),
                               columns.count,
                               {},
                               whole.accumulate});
  }
}

void BlockedSweep::finish_stored_gradient(const Block& whole, const RowGroup& left_out) const {
  if (whole.accumulate) return;
  tools_.backend.run(
      CopyJob::fill(left_out.of(whole.gradient), left_out.count(), whole.columns, 0));
  tools_.backend.run(CopyJob::fill({whole.gradient.from(0, whole.columns)}, whole.rows,
                                   whole.width - whole.columns, 0));
}

}  // namespace kloss::detail
