// Blocks of the logits themselves, which are swept as a caller's stored logits are. This form
// serves every call.
#include "linear/stored/form.hpp"
#include "linear/stored/gradient_scale.hpp"
#include "linear/stored/source.hpp"
#include "sweep/sweeper.hpp"

namespace kloss::detail {
namespace {

/// Whether a row's factors alone bound its gradient, whatever its logits are.
bool is_bounded_by_factors(const HeadSetup& setup) {
  const LossSpec& spec = setup.shape.spec;
  return !setup.call.entropy_gradient && !setup.call.z_loss_gradient && !setup.chosen.has_ids() &&
         spec.divergence != Divergence::reverse_kl &&
         !(spec.smoothed && spec.class_weights != nullptr);
}

class LogitForm final : public StoredForm {
 public:
  LogitForm(const HeadSetup& setup, Arena& arena)
      : StoredForm(setup),
        scales_(setup.work.gradient && setup.call.student &&
                setup.call.student->weight.type == Type::float16),
        needs_statistics_(setup.call.function != nullptr ||
                          (scales_ && !(setup.work.statistics && is_bounded_by_factors(setup)))),
        student_(BlockSource::student(setup, arena)),
        teacher_(BlockSource::teacher(setup, arena)),
        sweeper_(setup.resources.kernels,
                 Merger(backend(), setup.resources.communicator, largest_block(),
                        setup.work.statistics && !setup.has_whole_rows(), arena),
                 setup.chosen, largest_block(), arena),
        gradient_(student_.buffer()) {
    take_gradient_memory(arena, arena, gradient_.type);
    if (!setup.work.gradient || !setup.call.student) return;

    // The GEMMs take the gradient in the weight's type.
    const Type type = setup.call.student->weight.type;
    if (type == gradient_.type) return;
    // A 16-bit gradient can overwrite the first half of each float32 row, if the whole row is read
    // before any of it is written, or if the logits are in `kept` and not here.
    const bool all_kept = setup.call.student->kept && setup.call.kept_rows() == setup.shape.rows;
    if (all_kept || setup.resources.kernels.slices(largest_block()) == 1 ||
        (reduces_with_gradient(setup.shape) && sweeper_.reads_once(largest_block()))) {
      gradient_ = {gradient_.data, 2 * gradient_.pitch, type};
    } else {
      gradient_ = take_block(arena, setup.blocking, type);
    }
  }

  void start(const Block& /*whole*/, const RowGroup& rows) const override {
    student_.start(rows);
    teacher_.start(rows);
  }

  bool reduces_with_gradient(const Block& whole) const override {
    return setup_.work.both() && !needs_statistics_ && whole.columns <= setup_.blocking.columns;
  }

  void round(const Step& step, Pass::Kind kind) const override {
    sweeper_.round(materialize(step), kind, step.rows.memory, step.place);
  }

  GradientValues gradient(const Step& step, bool /*entropy_gradient*/) const override {
    const RowGroup& rows = step.rows;
    const Block block = materialize(step);
    if (scales_ && step.place.first)
      launch(backend(), GradientScaleJob{block.spec, rows.memory, needs_statistics_});
    reduces_with_gradient(step.whole) ? sweeper_.run_alone(block, rows.memory)
                                      : sweeper_.gradient(block, rows.memory);
    if (!setup_.call.student && rows.order != nullptr) {
      launch(backend(), CopyJob{.source = {block.gradient},
                                .target = rows.of(step.whole.gradient.from(0, step.columns.first)),
                                .rows = rows.count(),
                                .columns = step.columns.count,
                                .accumulate = step.whole.accumulate});
    }
    return {block.gradient, scales_ ? &rows.memory.state->unscale : nullptr};
  }

 private:
  Block largest_block() const {
    const auto columns = static_cast<int>(setup_.blocking.columns);
    return {.spec = setup_.shape.spec,
            .student = student_.buffer(),
            .teacher = teacher_.buffer(),
            .rows = setup_.blocking.rows,
            .columns = columns,
            .width = columns};
  }

  Block materialize(const Step& step) const {
    Block block = step.rows.block_of(step.whole, step.columns);
    block.student = student_.logits(step, memory_.scratch);
    if (block.spec.has_teacher()) teacher_.give_to(block, step, memory_.scratch);
    if (setup_.call.student || step.rows.order != nullptr) {
      block.gradient = gradient_;
      block.accumulate = false;
    } else if (setup_.work.gradient) {
      block.gradient = step.whole.gradient.from(step.rows.first, step.columns.first);
    }
    return block;
  }

  bool scales_;  ///< a float16 gradient is scaled into its range
  /// That scale, or the function of token_loss, needs the statistics. This rules out a single read.
  bool needs_statistics_;
  BlockSource student_;
  BlockSource teacher_;
  Sweeper sweeper_;
  Matrix gradient_;  ///< of a block whose logits are in the workspace
};

}  // namespace

std::unique_ptr<StoredForm> make_logit_form(const HeadSetup& setup, Arena& arena) {
  return std::make_unique<LogitForm>(setup, arena);
}

}  // namespace kloss::detail
