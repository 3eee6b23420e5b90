#include "linear/layer_gradient.hpp"

namespace kloss::detail {

LayerGradient::LayerGradient(const Tools& tools, const LinearCall& call, const Block& shape,
                             const Blocking& blocking, Arena& arena)
    : tools_(tools),
      call_(call),
      features_(call.student->features),
      sums_over_ranks_(tools.communicator != nullptr && !call.partial_hidden),
      wide_weight_(blocking.wide_weight_gradient) {
  const auto floats = [&](std::int64_t rows, std::int64_t columns) {
    return Matrix{arena.take<float>(rows * columns), columns};
  };
  if (call.hidden_gradient) {
    hidden_sums_ = floats(sums_over_ranks_ ? shape.rows : blocking.rows, features_);
  }
  if (call.weight_gradient) {
    weight_sums_ = wide_weight_ ? floats(shape.columns, features_) : call.weight_gradient->matrix;
  }
  if (call.bias_gradient) {
    const Type type = call.student->weight.type;
    const std::int64_t pitch = round_up(blocking.rows, 8);
    bias_sums_ = floats(1, round_up(shape.columns, 8));
    ones_ = {arena.take<char>(pitch * size_of(type)), pitch, type};
  }
}

void LayerGradient::add(const GradientBlock& block, std::span<char> scratch) const {
  const std::int64_t rows = block.rows.count();
  const auto [first, columns] = block.columns;
  const bool later_rows = block.rows.first > 0;
  const auto run = [&](Product product) {
    product.unscale = block.unscale;
    tools_.gemm.run(product, scratch);
  };
  if (call_.hidden_gradient) {
    run({.left = {block.values},
         .right = {call_.student->weight.from(first)},
         .result = hidden_sums_.from(sums_over_ranks_ ? block.rows.first : 0),
         .rows = rows,
         .columns = features_,
         .inner = columns,
         .accumulate = first > 0});
  }
  if (call_.weight_gradient) {
    run({.left = {block.values, true},
         .right = {block.hidden},
         .result = weight_sums_.from(first),
         .rows = columns,
         .columns = features_,
         .inner = rows,
         .accumulate = later_rows || (call_.weight_gradient->accumulate && !wide_weight_)});
  }
  if (call_.bias_gradient) {
    if (first == 0 && !later_rows) tools_.backend.run(CopyJob::fill({ones_}, 1, rows, 1));
    run({.left = {ones_},
         .right = {block.values},
         .result = bias_sums_.from(0, first),
         .rows = 1,
         .columns = columns,
         .inner = rows,
         .accumulate = later_rows});
  }
}

void LayerGradient::write_hidden(const RowGroup& rows) const {
  const Sink& sink = *call_.hidden_gradient;
  tools_.backend.run(rows.cleaning(
      {{hidden_sums_}, rows.of(sink.matrix), rows.count(), features_, {}, sink.accumulate}));
}

void LayerGradient::finish_rows(const RowGroup& rows) const {
  if (call_.hidden_gradient && !sums_over_ranks_) write_hidden(rows);
}

void LayerGradient::finish(const Block& whole, const RowOrder::Groups& groups) const {
  const Backend& backend = tools_.backend;
  const std::int64_t padding = whole.width - whole.columns;
  const auto clear = [&](const Sink& sink, const Rows& part, std::int64_t rows,
                         std::int64_t columns) {
    if (!sink.accumulate) backend.run(CopyJob::fill(part, rows, columns, 0));
  };
  if (const auto& sink = call_.hidden_gradient) {
    if (sums_over_ranks_) {
      tools_.communicator->all_reduce(backend, static_cast<float*>(hidden_sums_.data),
                                      groups.kept.count() * features_);
      write_hidden(groups.kept);
    }
    clear(*sink, groups.left_out.of(sink->matrix), groups.left_out.count(), features_);
  }
  if (const auto& sink = call_.weight_gradient) {
    if (wide_weight_) {
      backend.run(
          CopyJob{{weight_sums_}, {sink->matrix}, whole.columns, features_, {}, sink->accumulate});
    }
    clear(*sink, {sink->matrix.from(whole.columns)}, padding, features_);
  }
  if (const auto& sink = call_.bias_gradient) {
    backend.run(CopyJob{{bias_sums_}, {sink->matrix}, 1, whole.columns, {}, sink->accumulate});
    clear(*sink, {sink->matrix.from(0, whole.columns)}, 1, padding);
  }
}

}  // namespace kloss::detail
