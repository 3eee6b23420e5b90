// Compiled once for each KLOSS_HOST_COPY and KLOSS_STUDENT type.
#include "sweep/host/rows.hpp"

#include "sweep/host/row.hpp"
#include "sweep/variant.hpp"

namespace kloss::detail {
namespace {

template <class Variant>
void run_row(const Block& block, const Pass& pass, std::int64_t index, std::int64_t next) {
  const LossSpec& spec = block.spec;
  const RowTask& task = block.tasks[index];
  const HostRow<Variant> row{block, index, next};

  if (pass.kind == Pass::first_round || pass.kind == Pass::second_round) {
    Statistics<float> statistics = empty_statistics<float>(spec);
    if (!task.skipped()) {
      statistics = pass.kind == Pass::first_round ? row.first_round(task)
                                                  : row.second_round(pass.rows[index].load(spec));
    }
    encode(spec, pass.round(), statistics, pass.words + index * word_count(spec, pass.round()));
    return;
  }

  const bool zero = !task.has_gradient(*block.denominators);
  if (pass.kind == Pass::gradient) {
    if (!zero) row.write_gradient(task, pass.rows[index].load(spec), false);
  } else if (!task.skipped()) {
    pass.rows[index].store(spec, row.read_once(task, !zero));
  }
  if (!block.accumulate) {
    const int first = zero ? 0 : block.columns;
    std::fill(block.gradient.at(index, first), block.gradient.at(index, block.width), 0);
  }
}

/// Each tuned variant takes seconds to compile. That is not worth it for processors without AVX2 or
/// for float16, which are both rare in training on a host, nor under the sanitizers.
template <class Student>
using HostVariants =
#ifdef __SANITIZE_ADDRESS__
    GeneralVariants;
#else
    std::conditional_t<HostCopy::KLOSS_HOST_COPY == HostCopy::plain ||
                           std::is_same_v<Student, float16>,
                       GeneralVariants, TunedVariants<> >;
#endif

template <class Student>
void run_rows(const Block& block, const Pass& pass, const Range& rows) {
  const std::int64_t last = rows.first + rows.count;
  [[maybe_unused]] const FlushSubnormals flush;
  HostVariants<Student>::template choose<Student>(block, [&]<class Variant>(Variant) {
    for (std::int64_t row = rows.first; row < last; ++row) {
      const bool more = row + 1 < last && !block.tasks[row + 1].skipped();
      const std::int64_t next = more ? row + 1 : row;
      if (Variant::serves(feature::row_temperatures)) {
        run_row<Variant>(block.for_row(row), pass, row, next);
      } else {
        run_row<Variant>(block, pass, row, next);
      }
    }
  });
}

}  // namespace

template <HostCopy kCopy, class Student>
HostRows built_host_rows() {
  return {vector_name, run_rows<Student>};
}

template HostRows built_host_rows<HostCopy::KLOSS_HOST_COPY, KLOSS_STUDENT>();

}  // namespace kloss::detail
