#include "linear/layer_gradient.hpp"

namespace kloss::detail {

LayerGradient::LayerGradient(const Resources& resources, const LinearCall& call, const Block& shape,
                             const Blocking& blocking, float* group_sums, Arena& arena)
    : resources_(resources),
      call_(call),
      features_(call.student->features),
      sums_over_ranks_(call.hidden_gradient && !sums_by_group(resources, call)),
      wide_weight_(blocking.wide_weight_gradient) {
  const auto floats = [&](std::int64_t rows, std::int64_t columns) {
    return Matrix{arena.take<float>(rows * columns), columns};
  };
  hidden_sums_ = sums_over_ranks_ ? floats(shape.rows, features_) : Matrix{group_sums, features_};
  if (call.weight_gradient) {
    weight_sums_ = wide_weight_ ? floats(shape.columns, features_) : call.weight_gradient->matrix;
  }
  if (call.bias_gradient) {
    const Type type = call.student->weight.type;
    const std::int64_t pitch = round_up(blocking.rows, 8);
    bias_sums_ = floats(resources.gemm.least_rows(), round_up(shape.columns, 8));
    row_factors_ = {arena.take<char>(resources.gemm.least_rows() * pitch * size_of(type)), pitch,
                    type};
  }
}

void LayerGradient::add(const GradientBlock& block, std::span<char> scratch) const {
  const std::int64_t rows = block.rows.count();
  const auto [first, columns] = block.columns;
  const bool later_rows = block.rows.first > 0;
  const Number factors{{block.factors, 1}};
  const auto run = [&](Product product) {
    product.unscale = block.unscale;
    resources_.gemm.run(product, scratch);
  };
  if (call_.hidden_gradient) {
    run({.left = {block.values},
         .right = {call_.student->weight.from(first)},
         .result = hidden_sums_.from(sums_over_ranks_ ? block.rows.first : 0),
         .rows = rows,
         .columns = features_,
         .inner = columns,
         .accumulate = first > 0,
         .allow_tf32 = call_.student->allow_tf32});
    if (block.last) finish_hidden(block, factors);
  }
  if (call_.weight_gradient) {
    // An ignored row's hidden state may be NaN, and 0 * NaN would spoil the weight's gradient.
    if (first == 0)
      launch(resources_.backend,
             block.rows.zeroing_ignored(
                 {block.rows.of(call_.student->hidden), {block.hidden}, rows, features_, factors}));
    run({.left = {block.values, true},
         .right = {block.hidden},
         .result = weight_sums_.from(first),
         .rows = columns,
         .columns = features_,
         .inner = rows,
         .accumulate = later_rows || (call_.weight_gradient->accumulate && !wide_weight_),
         .allow_tf32 = call_.student->allow_tf32});
  }
  if (call_.bias_gradient) {
    const int copies = resources_.gemm.least_rows();
    if (first == 0)
      launch(resources_.backend, CopyJob{{{block.factors}}, {row_factors_}, copies, rows});
    run({.left = {row_factors_},
         .right = {block.values},
         .result = bias_sums_.from(0, first),
         .rows = copies,
         .columns = columns,
         .inner = rows,
         .accumulate = later_rows});
  }
}

void LayerGradient::finish_hidden(const GradientBlock& block, const Number& factors) const {
  const RowGroup& rows = block.rows;
  if (!sums_over_ranks_) return write_hidden(rows, factors);
  if (factors.vector) {
    const Rows sums{hidden_sums_.from(rows.first)};
    launch(resources_.backend, CopyJob{sums, sums, rows.count(), features_, factors});
  }
  if (!rows.last) return;
  // The all-reduce goes on the second queue, so that it overlaps the weight's last GEMM.
  resources_.communicator->all_reduce(resources_.backend.fork(),
                                      static_cast<float*>(hidden_sums_.data),
                                      (rows.first + rows.count()) * features_);
}

void LayerGradient::write_hidden(const RowGroup& rows, const Number& factors) const {
  const Sink& sink = *call_.hidden_gradient;
  launch(resources_.backend, rows.zeroing_ignored({{hidden_sums_},
                                                   rows.of(sink.matrix),
                                                   rows.count(),
                                                   features_,
                                                   factors,
                                                   sink.accumulate}));
}

void LayerGradient::finish(const Block& whole, const RowLoop::Split& split) const {
  const Backend& backend = resources_.backend;
  const std::int64_t padding = whole.width - whole.columns;
  const auto clear = [&](const Sink& sink, const Rows& part, std::int64_t rows,
                         std::int64_t columns) {
    if (!sink.accumulate) launch(backend, CopyJob::fill(part, rows, columns, 0));
  };
  if (const auto& sink = call_.hidden_gradient) {
    if (sums_over_ranks_) {
      backend.join();
      write_hidden(split.swept, {});
    }
    clear(*sink, split.skipped.of(sink->matrix), split.skipped.count(), features_);
  }
  if (const auto& sink = call_.weight_gradient) {
    if (wide_weight_) {
      launch(
          backend,
          CopyJob{{weight_sums_}, {sink->matrix}, whole.columns, features_, {}, sink->accumulate});
    }
    clear(*sink, {sink->matrix.from(whole.columns)}, padding, features_);
  }
  if (const auto& sink = call_.bias_gradient) {
    launch(backend, CopyJob{{bias_sums_}, {sink->matrix}, 1, whole.columns, {}, sink->accumulate});
    clear(*sink, {sink->matrix.from(0, whole.columns)}, 1, padding);
  }
}

}  // namespace kloss::detail
