// Blocks of whole rows, as float16 distances from a float32 origin near the maximum of each run of
// columns. This form serves a bfloat16 student with a dense teacher, in half the bytes of float32
// logits.
//
// A sweep of the distances gives the divergence and the whole gradient. Both models' normalisers
// then come from the same rounded values as their columns, so equal layers give exactly 0. The
// student's own terms must be more accurate, and take their statistics from the producer.
#include "linear/producer/tiles.hpp"
#include "linear/stored/divergence_job.hpp"
#include "linear/stored/source.hpp"
#include "sweep/sweeper.hpp"

namespace kloss::detail {
namespace {

/// One model's block.
struct Distances {
  Matrix values;
  RunOrigins origins;
  std::optional<GroupHidden> hidden;

  Distances(const HeadSetup& setup, Arena& arena)
      : values(take_block(arena, setup.blocking, Type::float16)) {
    const Tiling tiling = setup.resources.producer->tiling(*setup.call.student, setup.blocking.rows,
                                                           setup.blocking.columns);
    origins = RunOrigins::of_runs(setup.shape.columns, tiling.run_columns);
    origins.values = arena.take<float>(setup.blocking.rows * origins.runs);
  }
};

class DistanceForm final : public StoredForm {
 public:
  DistanceForm(const HeadSetup& setup, Arena& arena)
      : StoredForm(setup), student_spec_(student_alone(setup.shape.spec)), student_(setup, arena) {
    // Only the student's block is needed by the gradient's GEMMs.
    const Arena after_student = arena;
    tiles_.emplace(setup.resources, *setup.call.student,
                   setup.call.has_student_terms ? &student_spec_ : nullptr, setup.blocking, false,
                   arena);
    if (setup.call.teacher) {
      teacher_.emplace(setup, arena);
      teacher_->hidden.emplace(setup, setup.call.teacher, arena);
    } else {
      stored_teacher_.emplace(BlockSource::teacher(setup, arena));
    }
    student_.hidden.emplace(setup, setup.call.student, arena);
    Block largest = setup.shape;
    largest.rows = setup.blocking.rows;
    largest.student = student_.values;
    largest.teacher = teacher_ ? teacher_->values : stored_teacher_->buffer();
    sweeper_.emplace(setup.resources.kernels, Merger(backend(), nullptr, largest, false, arena),
                     setup.chosen, largest, arena);
    take_gradient_memory(arena, after_student, Type::bfloat16);
  }

  LossSpec statistics_spec() const override {
    return setup_.call.has_student_terms ? student_spec_ : setup_.shape.spec;
  }

  void start(const Block& /*whole*/, const RowGroup& rows) const override {
    tiles_->start(rows.memory);
    student_.hidden->start(rows);
    if (teacher_) teacher_->hidden->start(rows);
  }

  bool reduces_with_gradient(const Block& /*whole*/) const override { return true; }

  GradientValues gradient(const Step& step, bool /*entropy_gradient*/) const override {
    const RowMemory& rows = step.rows.memory;
    const bool has_student_terms = setup_.call.has_student_terms;
    Block block = step.rows.block_of(step.whole, step.columns);
    if (teacher_) {
      produce(step, *teacher_, false);
      block.teacher = teacher_->values;
      block.teacher_origins = teacher_->origins;
    } else {
      stored_teacher_->give_to(block, step, {});
    }
    const Block produced = produce(step, student_, has_student_terms);
    block.student = block.gradient = student_.values;
    block.student_origins = student_.origins;
    block.gradient.type = Type::bfloat16;
    sweeper_->run_alone(block, rows);
    if (has_student_terms) {
      launch(backend(), DivergenceJob{block.spec, rows});
      tiles_->merge(produced, rows, {});
    }
    return {block.gradient};
  }

 private:
  Block produce(const Step& step, const Distances& model, bool has_statistics) const {
    Block block = step.rows.block_of(step.whole, step.columns);
    block.spec = has_statistics ? student_spec_ : LossSpec{};
    block.gradient = model.values;
    tiles_->run({.layer = model.hidden->layer(step.rows, step.columns),
                 .block = block,
                 .pass = {Pass::first_round, nullptr, has_statistics ? tiles_->words() : nullptr},
                 .origins = model.origins});
    return block;
  }

  LossSpec student_spec_;
  Distances student_;
  std::optional<TileRunner> tiles_;
  std::optional<Distances> teacher_;
  std::optional<BlockSource> stored_teacher_;
  std::optional<Sweeper> sweeper_;
};

}  // namespace

std::unique_ptr<StoredForm> make_distance_form(const HeadSetup& setup, Arena& arena) {
  return std::make_unique<DistanceForm>(setup, arena);
}

}  // namespace kloss::detail
