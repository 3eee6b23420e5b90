#include "linear/layer_gradient.hpp"

namespace kloss::detail {
namespace {

/// Multiplies each of the block's rows of `source` by its factor, and writes it to `target`. A row
/// that has no gradient may hold NaN, or another row's values, and gets zeros.
CopyJob scale_rows(const GradientBlock& block, const Packing& packing, const Rows& source,
                   const Rows& target, std::int64_t columns) {
  CopyJob job = block.rows.zeroing_ignored(
      {source, target, block.rows.count(), columns, {{block.factors, 1}}});
  job.places = packing.places;
  job.live = packing.live;
  return job;
}

}  // namespace

void GradientMemory::take_rows(const HeadSetup& setup, Arena& arena) {
  const LinearCall& call = setup.call;
  Arena beside_sums = arena;
  if (call.hidden_gradient) sums = arena.take<float>(setup.blocking.rows * call.student->features);
  if (call.weight_gradient)
    scaled = take_hidden(setup.has_whole_rows() ? beside_sums : arena, setup.blocking.rows,
                         *call.student);
  arena.cover(beside_sums);
}

LayerGradient::LayerGradient(const HeadSetup& setup, const LossSpec& spec,
                             const GradientMemory& memory, Arena& arena)
    : setup_(setup),
      call_(setup.call),
      backend_(setup.resources.backend),
      features_(call_.student->features),
      memory_(memory),
      idle_rows_(backend_, call_.skipping, spec, setup.blocking.rows, arena),
      hidden_(setup.resources, call_, setup.shape.rows, arena) {
  const std::int64_t columns = setup.shape.columns;
  if (setup.blocking.wide_weight_gradient) {
    weight_sums_ = {arena.take<float>(columns * features_), features_};
  } else if (call_.weight_gradient) {
    weight_sums_ = call_.weight_gradient->matrix;
  }
  if (call_.bias_gradient) {
    const Type type = call_.student->weight.type;
    const int copies = setup.gemm().least_rows();
    bias_sums_ = {arena.take<float>(copies * round_up(columns, 8)), round_up(columns, 8)};
    row_factors_ = {arena.take<char>(setup.blocking.rows * copies * size_of(type)), copies, type};
  }
}

bool LayerGradient::is_weight_misaligned() const {
  return call_.skipping.reader == Skipping::device && !weight_sums_.is_aligned();
}

void LayerGradient::add(const GradientBlock& block) const {
  if (is_weight_misaligned()) {
    // The vendor's GEMM reads all rows, and those that were skipped may hold anything.
    const Rows values{block.values};
    launch(backend_,
           block.rows.zeroing_ignored({values, values, block.rows.count(), block.columns.count}));
  }
  const Packing packing = idle_rows_.pack(block.rows, block.values, block.columns);
  if (call_.hidden_gradient) add_hidden(block, packing);
  if (call_.weight_gradient) add_weight(block, packing);
  if (call_.bias_gradient) add_bias(block, packing);
}

void LayerGradient::add_hidden(const GradientBlock& block, const Packing& packing) const {
  const Matrix sums{memory_.sums, features_};
  setup_.gemm().run({.left = {block.values},
                     .right = {call_.student->weight.from(block.columns.first)},
                     .result = sums,
                     .rows = packing.live.most,
                     .columns = features_,
                     .inner = block.columns.count,
                     .accumulate = block.columns.first > 0,
                     .unscale = block.unscale,
                     .allow_tf32 = call_.student->allow_tf32,
                     .tokens = packing.live},
                    memory_.scratch);
  if (!block.last) return;
  CopyJob write =
      scale_rows(block, packing, {sums, packing.places}, hidden_.target(block.rows), features_);
  write.accumulate = hidden_.accumulates();
  launch(backend_, write);
  if (block.rows.last) hidden_.start_sum();
}

void LayerGradient::add_weight(const GradientBlock& block, const Packing& packing) const {
  const auto [first, columns] = block.columns;
  if (first == 0) {
    launch(backend_, scale_rows(block, packing, block.rows.of(call_.student->hidden),
                                {memory_.scaled, packing.places}, features_));
  }
  const bool adds = call_.weight_gradient->accumulate && !setup_.blocking.wide_weight_gradient;
  const Product product{.left = {block.values, true},
                        .right = {memory_.scaled},
                        .result = weight_sums_.from(first),
                        .rows = columns,
                        .columns = features_,
                        .inner = packing.live.most,
                        .accumulate = block.rows.first > 0 || adds,
                        .unscale = block.unscale,
                        .allow_tf32 = call_.student->allow_tf32,
                        .tokens = packing.live};
  const bool is_counted = call_.skipping.reader == Skipping::device && !is_weight_misaligned();
  if (call_.deferred_weight != nullptr) {
    *call_.deferred_weight = {product, memory_.scratch, is_counted,
                              call_.deferred_weight->workspace};
  } else {
    (is_counted ? setup_.gemm() : setup_.resources.gemm).run(product, memory_.scratch);
  }
}

void LayerGradient::add_bias(const GradientBlock& block, const Packing& packing) const {
  const std::int64_t copies = row_factors_.pitch;
  if (block.columns.first == 0)
    launch(backend_, scale_rows(block, packing, {}, {row_factors_, packing.places}, copies));
  setup_.gemm().run({.left = {row_factors_, true},
                     .right = {block.values},
                     .result = bias_sums_.from(0, block.columns.first),
                     .rows = copies,
                     .columns = block.columns.count,
                     .inner = packing.live.most,
                     .accumulate = block.rows.first > 0,
                     .unscale = block.unscale,
                     .tokens = packing.live},
                    memory_.scratch);
}

void LayerGradient::finish(const Block& whole, const RowGroup& all) const {
  const std::int64_t padding = whole.width - whole.columns;
  const auto clear = [&](const Sink& sink, const Rows& part, std::int64_t rows,
                         std::int64_t columns) {
    if (!sink.accumulate) launch(backend_, CopyJob::zeros(part, rows, columns));
  };
  hidden_.finish(all);
  if (const auto& sink = call_.weight_gradient) {
    if (setup_.blocking.wide_weight_gradient) {
      launch(
          backend_,
          CopyJob{{weight_sums_}, {sink->matrix}, whole.columns, features_, {}, sink->accumulate});
    }
    clear(*sink, {sink->matrix.from(whole.columns)}, padding, features_);
  }
  if (const auto& sink = call_.bias_gradient) {
    launch(backend_, CopyJob{{bias_sums_}, {sink->matrix}, 1, whole.columns, {}, sink->accumulate});
    clear(*sink, {sink->matrix.from(0, whole.columns)}, 1, padding);
  }
}

}  // namespace kloss::detail
