#include "linear/blocked_sweep.hpp"

#include <algorithm>

#include "linear/blocking.hpp"

namespace kloss::detail {

BlockedSweep::BlockedSweep(const Tools& tools, const LinearCall& call, const Block& shape,
                           Work work, const Blocking& blocking, Arena& arena)
    : tools_(tools),
      call_(call),
      work_(work),
      blocking_(blocking),
      scales_(work.gradient && call.student && call.student->weight.type == Type::float16),
      order_(tools.backend, call.skip_dropped_rows, shape.rows, arena),
      student_(tools, call.student, shape.student, call.skip_dropped_rows,
               call.weight_gradient.has_value(), blocking, arena),
      teacher_(tools, call.teacher, shape.teacher,
               call.skip_dropped_rows && shape.spec.has_teacher(), false, blocking, arena),
      sweeper_(tools.backend, tools.communicator, largest_block(shape),
               work.statistics && blocking.columns < shape.columns, arena),
      gradient_(student_.tile()) {
  const std::size_t bytes =
      tools.gemm.scratch_bytes(blocking.rows * blocking.columns * size_of(student_.tile().type));
  scratch_ = {arena.take<char>(static_cast<std::int64_t>(bytes)), bytes};
  if (!work.gradient || !call.student) return;
  layer_.emplace(tools, call, shape, blocking, arena);

  // The GEMMs take the gradient in the weight's type.
  const Type type = call.student->weight.type;
  if (type == gradient_.type) return;
  const Block largest = largest_block(shape);
  const bool in_one_pass = work.statistics && !scales_ && blocking.columns >= shape.columns;
  // It fits in the first half of each row of logits, if all of that row is read before it is
  // written.
  if (tools.backend.schedule().slices(largest) == 1 ||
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
  const std::int64_t kept = groups.kept.count();
  // Even without rows there is one group, which joins the collectives and clears the gradients.
  const std::int64_t count = std::max<std::int64_t>(1, divide_up(kept, blocking_.rows));
  const std::int64_t step = std::min(blocking_.rows, rows_per_group(kept, count));
  for (std::int64_t index = 0; index == 0 || index * step < kept; ++index) {
    const RowGroup rows = groups.kept.part(Range::part(index, step, kept));
    student_.start(rows);
    teacher_.start(rows);
    if (whole.columns <= blocking_.columns) {
      sweep_in_one_block(whole, rows);
    } else {
      sweep_in_several_blocks(whole, rows);
    }
    if (layer_) layer_->finish_rows(rows);
  }
  if (work_.statistics) order_.restore(memory);
  if (layer_) {
    layer_->finish(whole, groups);
  } else if (work_.gradient) {
    finish_stored_gradient(whole, groups.left_out);
  }
}

void BlockedSweep::sweep_in_one_block(const Block& whole, const RowGroup& rows) const {
  const Range columns{0, whole.columns};
  const Block block = make_block(whole, rows, columns);
  if (scales_) {
    if (work_.statistics) sweeper_.statistics(block, rows.memory);
    choose_scale(whole, rows);
    sweeper_.gradient(block, rows.memory);
  } else {
    const Mailbox mailbox = sweeper_.mailbox(block, work_);
    tools_.backend.fill(mailbox.words, mailbox.count * sizeof blank_word, blank_word & 0xff);
    sweeper_.run(block, rows.memory, work_);
  }
  if (work_.gradient) pass_on(whole, block, rows, columns);
}

void BlockedSweep::sweep_in_several_blocks(const Block& whole, const RowGroup& rows) const {
  const auto count = divide_up<std::int64_t>(whole.columns, blocking_.columns);
  const auto for_each_block = [&](auto use) {
    for (std::int64_t index = 0; index < count; ++index) {
      const Range columns = Range::part(index, blocking_.columns, whole.columns);
      use(make_block(whole, rows, columns), columns, BlockPlace{index == 0, index == count - 1});
    }
  };
  const auto round = [&](Pass::Kind kind) {
    for_each_block([&](const Block& block, const Range& /*columns*/, BlockPlace place) {
      sweeper_.round(block, kind, rows.memory, place);
    });
  };
  if (work_.statistics) round(Pass::first_round);
  if (work_.statistics && whole.spec.second_round) round(Pass::second_round);
  if (!work_.gradient) return;
  if (scales_) choose_scale(whole, rows);
  for_each_block([&](const Block& block, const Range& columns, BlockPlace /*place*/) {
    sweeper_.gradient(block, rows.memory);
    pass_on(whole, block, rows, columns);
  });
}

Block BlockedSweep::make_block(const Block& whole, const RowGroup& rows,
                               const Range& columns) const {
  Block block = whole;
  block.rows = rows.count();
  block.tasks = rows.memory.tasks;
  block.columns = block.width = static_cast<int>(columns.count);
  block.first_column += static_cast<int>(columns.first);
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
  tools_.backend.run(ScaleJob{whole.spec, rows.memory});
}

/// Takes a block's gradient to where the caller wants it.
void BlockedSweep::pass_on(const Block& whole, const Block& block, const RowGroup& rows,
                           const Range& columns) const {
  if (layer_) {
    if (call_.weight_gradient && columns.first == 0) student_.clean_hidden(rows);
    layer_->add({rows, columns, block.gradient, student_.hidden(),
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
