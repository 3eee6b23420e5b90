#include "linear/sparse/sparse_head.hpp"

#include "linear/sparse/dots.hpp"

namespace kloss::detail {
namespace {

/// A chosen column costs as much here as about this many columns do in the GEMMs.
constexpr std::int64_t device_column_cost = 120;
constexpr std::int64_t host_column_cost = 48;

/// The stretches' sums then take half as much memory as 16-bit hidden states do.
constexpr int rows_per_stretch = 4;

std::int64_t column_cost(const Resources& resources) {
  return resources.backend.memory() == Memory::host ? host_column_cost : device_column_cost;
}

/// The most entries in a row that is not long. Without blocks, no row is long. If the GEMMs cannot
/// skip rows, they cover all rows anyway, so every row is long.
int most_entries(const HeadSetup& setup) {
  if (setup.blocking.rows == 0) return setup.chosen.count();
  if (!setup.call.skipping.ignored_rows) return 0;
  return static_cast<int>(setup.shape.columns / column_cost(setup.resources));
}

}  // namespace

bool SparseHead::can_number(const Block& shape, const LinearCall& call, const ChosenCall& chosen) {
  const std::int64_t pieces = divide_up(call.student->features, +WeightedSums::least_piece);
  return shape.rows * std::max<std::int64_t>(chosen.count, pieces) <= most_rows &&
         shape.width * pieces <= most_rows;
}

bool SparseHead::has_long_rows(const Resources& resources, const LinearCall& call,
                               const ChosenCall& chosen) {
  // Without skipping, all rows are long or none is. Assume then that half of each list is padding.
  const std::int64_t entries = call.skipping.ignored_rows ? chosen.count : chosen.count / 2;
  return !resources.forces_fast_paths && entries * column_cost(resources) > chosen.vocab_size;
}

SparseHead::SparseHead(const HeadSetup& setup, Arena& arena)
    : setup_(setup),
      backend_(setup.resources.backend),
      merger_(backend_, setup.resources.communicator, setup.shape, false, arena),
      words_(arena.take<std::uint32_t>(setup.shape.rows *
                                       word_count(setup.shape.spec, Fields::first_round))),
      hidden_(setup.resources, setup.call, setup.shape.rows, arena),
      most_entries_(most_entries(setup)) {
  if (setup.blocking.rows > 0) {
    const Matrix hidden = hidden_.target({}).matrix;
    long_rows_ = std::make_unique<LongRows>(setup, most_entries_, hidden, arena);
  }
  if (!setup.work.gradient) return;
  const std::int64_t rows = setup.shape.rows;
  const std::int64_t entries = rows * most_entries_;
  runs_[0] = {arena.take<SortKey>(entries), arena.take<int>(rows), most_entries_};
  if (!setup.call.weight_gradient && !setup.call.bias_gradient) return;
  runs_[1] = {arena.take<SortKey>(entries), arena.take<int>(rows), most_entries_};
  starts_ = arena.take<int>(setup.shape.width + 1);
  // No column has more entries than there are rows.
  if (rows >= ColumnIndex::least_stretch)
    most_stretches_ = static_cast<int>(rows / rows_per_stretch);
  stretch_sums_ = arena.take<float>(std::int64_t{most_stretches_} * setup.call.student->features);
}

void SparseHead::run(const Block& whole, const RowMemory& memory) const {
  const ChosenSteps& chosen = setup_.chosen;
  if (setup_.work.statistics) {
    launch(backend_, DotsJob{whole, *setup_.call.student, most_entries_});
    if (long_rows_) long_rows_->compute_logits(whole, memory);
    merger_.merge(chosen.restricted_round(whole, words_), memory, {});
    chosen.after_first_round(whole, memory, {});
  }
  if (!setup_.work.gradient) return;
  if (setup_.call.function != nullptr) setup_.call.function->run(memory, {0, memory.rows});
  chosen.differentiate(whole, memory);
  differentiate(whole, memory);
}

void SparseHead::differentiate(const Block& whole, const RowMemory& memory) const {
  const LinearCall& call = setup_.call;
  const LinearSource& layer = *call.student;
  const RowGroup all{memory, 0, nullptr};
  launch(backend_, SeedRunsJob{whole, memory, runs_[0]});
  if (call.hidden_gradient) {
    const WeightedSums sums{layer.weight,          layer.features, hidden_.target(all).matrix,
                            hidden_.accumulates(), whole.rows,     WeightedSums::weight_lanes};
    launch(backend_, RowSumsJob{sums, setup_.chosen.gradients(), runs_[0]});
  }
  if (!long_rows_) hidden_.start_sum();
  if (call.weight_gradient || call.bias_gradient) {
    const ColumnIndex index = sort_by_column(whole);
    if (call.weight_gradient)
      sum_columns(whole, index, layer.hidden, layer.features, *call.weight_gradient);
    if (const auto& sink = call.bias_gradient)
      sum_columns(whole, index, {}, 1,
                  {{sink->matrix.data, 1, sink->matrix.type}, sink->accumulate});
  }
  if (long_rows_) {
    long_rows_->add_gradient(whole, memory);
    hidden_.start_sum();
  }
  hidden_.finish(all);
}

ColumnIndex SparseHead::sort_by_column(const Block& whole) const {
  const auto rows = static_cast<int>(whole.rows);
  Runs sorted = runs_[0];
  Runs spare = runs_[1];
  for (int run_rows = 1; run_rows < rows; run_rows *= 2) {
    launch(backend_, MergeRunsJob{sorted, spare, rows, run_rows});
    std::swap(sorted, spare);
  }
  static_assert(sizeof(Summand) == sizeof(SortKey));
  auto* const summands = reinterpret_cast<Summand*>(spare.keys);
  launch(backend_, IndexColumnsJob{whole, sorted, setup_.chosen.gradients(), summands, starts_});
  return {sorted, summands, starts_, most_stretches_};
}

void SparseHead::sum_columns(const Block& whole, ColumnIndex index, const Matrix& source,
                             int features, const Sink& sink) const {
  index.stretch_sums = {stretch_sums_, features};
  const int lanes = features > 1 ? WeightedSums::hidden_lanes : 1;
  launch(
      backend_,
      StretchSumsJob{{source, features, index.stretch_sums, false, most_stretches_, lanes}, index});
  launch(
      backend_,
      ColumnSumsJob{{source, features, sink.matrix, sink.accumulate, whole.width, lanes}, index});
}

}  // namespace kloss::detail
