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
  GroupHidden hidden;
  Matrix values;
  RunOrigins origins;

  Distances(const HeadSetup& setup, const std::optional<LinearSource>& linear, int run_columns,
            Arena& arena)
      : hidden(setup, linear, false, arena),
        values(take_block(arena, setup.blocking, Type::float16)),
        origins(RunOrigins::of_runs(setup.shape.columns, run_columns)) {
    origins.values = arena.take<float>(setup.blocking.rows * origins.runs);
  }
};

class DistanceForm final : public StoredForm {
 public:
  DistanceForm(const HeadSetup& setup, Arena& arena)
      : StoredForm(setup),
        student_spec_(student_alone(setup.shape.spec)),
        tiles_(setup.resources, *setup.call.student,
               setup.call.has_student_terms ? &student_spec_ : nullptr, setup.blocking, false,
               shared_bytes(), arena),
        student_(setup, setup.call.student, tiles_.tiling().run_columns, arena) {
    if (setup.call.teacher) {
      teacher_.emplace(setup, setup.call.teacher, tiles_.tiling().run_columns, arena);
    } else {
      stored_teacher_.emplace(BlockSource::teacher(setup, arena));
    }
    Block largest = setup.shape;
    largest.rows = setup.blocking.rows;
    largest.student = student_.values;
    largest.teacher = teacher_ ? teacher_->values : stored_teacher_->buffer();
    sweeper_.emplace(setup.resources.kernels, Merger(backend(), nullptr, largest, false, arena),
                     setup.chosen, largest, arena);
    group_sums_ = reinterpret_cast<float*>(tiles_.memory());
    scratch_ = take_scratch(arena, setup.resources.gemm, setup.blocking, Type::bfloat16);
  }

  void start(const Block& /*whole*/, const RowGroup& rows) const override {
    tiles_.start(rows.memory);
    student_.hidden.start(rows);
    if (teacher_) teacher_->hidden.start(rows);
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
      block.teacher = stored_teacher_->logits(step, scratch_);
    }
    const Block produced = produce(step, student_, has_student_terms);
    block.student = block.gradient = student_.values;
    block.student_origins = student_.origins;
    block.gradient.type = Type::bfloat16;
    sweeper_->run_alone(backend(), block, rows);
    if (has_student_terms) {
      launch(backend(), DivergenceJob{block.spec, rows});
      tiles_.merge(produced, rows, {});
    }
    return {block.gradient, {tiles_.memory(), setup_.call.student->features, Type::bfloat16}};
  }

 private:
  /// The tiles' memory later holds the sums of the hidden gradient, and then the hidden states for
  /// the weight's.
  std::size_t shared_bytes() const {
    return std::max(setup_.group_sum_count() * sizeof(float),
                    setup_.blocking.rows * setup_.call.student->features * sizeof(bfloat16));
  }

  Block produce(const Step& step, const Distances& model, bool has_statistics) const {
    Block block = step.rows.block_of(step.whole, step.columns);
    block.spec = has_statistics ? student_spec_ : LossSpec{};
    block.gradient = model.values;
    tiles_.run({.layer = model.hidden.layer(step.rows, step.columns),
                .block = block,
                .pass = {Pass::first_round, nullptr, has_statistics ? tiles_.memory() : nullptr},
                .origins = model.origins});
    return block;
  }

  LossSpec student_spec_;
  TileRunner tiles_;
  Distances student_;
  std::optional<Distances> teacher_;
  std::optional<BlockSource> stored_teacher_;
  std::optional<Sweeper> sweeper_;
};

}  // namespace

std::unique_ptr<StoredForm> make_distance_form(const HeadSetup& setup, Arena& arena) {
  return std::make_unique<DistanceForm>(setup, arena);
}

}  // namespace kloss::detail
