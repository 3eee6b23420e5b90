// Compiled once for each KLOSS_STUDENT type, so that the types build side by side.
#include "sweep/host_rows.hpp"

#include "sweep/host_row.hpp"
#include "sweep/variant.hpp"

namespace kloss::detail {
namespace {

template <class Variant>
void run_row(const Block& block, const Pass& pass, std::int64_t index, std::int64_t next) {
  const Plan& plan = block.plan;
  const RowTask& task = block.tasks[index];
  const HostRow<Variant> row{block, index, next};

  if (pass.kind == Pass::softmax || pass.kind == Pass::mixture) {
    Statistics<float> statistics = empty_statistics<float>(plan);
    if (!task.skipped()) {
      statistics = pass.kind == Pass::softmax ? row.softmax_round(task)
                                              : row.mixture_round(pass.rows[index]);
    }
    encode(plan, pass.round(), statistics, pass.words + index * word_count(plan, pass.round()));
    return;
  }

  if (pass.kind == Pass::single_read && !task.skipped()) {
    Statistics<float>& statistics = pass.rows[index];
    statistics = row.softmax_round(task);
    if (plan.has_mixture()) statistics = row.mixture_round(statistics);
  }
  const bool zero = task.skipped() || block.denominators->silent;
  if (!zero) row.write_gradient(task, pass.rows[index], pass.kind == Pass::single_read);
  if (!block.accumulate) {
    const int first = zero ? 0 : block.columns;
    std::fill(block.gradient.at(index, first), block.gradient.at(index, block.width), 0);
  }
}

}  // namespace

template <class Student>
void run_host_rows(const Block& block, const Pass& pass, std::int64_t first, std::int64_t last) {
  [[maybe_unused]] const FlushSubnormals flush;
  TunedVariants::choose<Student>(block, [&]<class Variant>(Variant) {
    for (std::int64_t row = first; row < last; ++row) {
      const bool more = row + 1 < last && !block.tasks[row + 1].skipped();
      run_row<Variant>(block, pass, row, more ? row + 1 : row);
    }
  });
}

template <class Student>
const char* host_instructions() {
  return vector_name;
}

template void run_host_rows<KLOSS_STUDENT>(const Block&, const Pass&, std::int64_t, std::int64_t);
template const char* host_instructions<KLOSS_STUDENT>();

}  // namespace kloss::detail
