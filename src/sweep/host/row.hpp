// One row on one host thread. Memory is read once; the later steps find the row in the cache.
#pragma once

#include <algorithm>
#include <array>

#include "rows/block.hpp"
#include "simd/vector_row.hpp"
#include "simd/wide.hpp"

namespace kloss::detail {

/// A *span* is this many chunks. A lane sums a span in float, and then adds that to a double. Each
/// addition may lose half a unit in the last place, and 16 of those stay inside the loss's
/// tolerance. A span also stays in the L1 cache between the search for its maximum and its sums.
inline constexpr int chunks_per_span = 16;
/// How far ahead memory is prefetched. The hardware's own prefetcher stops at every page.
inline constexpr int prefetch_bytes = 8192;

/// Not inlined, so that all variants share one copy. It runs only once for each row.
[[gnu::noinline]] inline Statistics<float> whole_row_of(const Block& block, std::int64_t row,
                                                        const Statistics<float>& others) {
  return whole_row(block.spec, others, block.tasks[row].label.column, block.chosen.listed + row);
}

template <class Variant>
struct HostRow {
  static constexpr int width = HostLanes::width;
  static constexpr int span = chunks_per_span * width;

  const Block& general;
  std::int64_t row;
  std::int64_t next_row;  ///< the row that this thread reads next

  /// The student and the teacher of one row.
  struct Readers {
    const Block& block;
    VectorRow student;
    VectorRow teacher;

    KLOSS_INLINE Readers(const Block& of, std::int64_t row)
        : block(of),
          student(of.student, row, of.columns),
          teacher(of.teacher, of.teacher_row(row), of.columns) {}

    KLOSS_INLINE Chunk<HostLanes> load(int column) const {
      return {student.load(column), block.spec.has_teacher() ? teacher.load(column) : 0,
              block.first_column + column, 0, block.columns - column};
    }

    template <int kLocality>
    KLOSS_INLINE void prefetch(int column, int ahead) const {
      student.template prefetch<kLocality>(column, ahead);
      if (block.spec.has_teacher()) teacher.template prefetch<kLocality>(column, ahead);
    }
  };

  /// Each span's maximum, to which the span's stored exponentials are relative.
  using SpanMaxima = std::array<float, 2048>;

  KLOSS_INLINE Statistics<float> read_once(const RowTask& task, bool has_gradient) const {
    if constexpr (Variant::is_plain && std::is_same_v<typename Variant::Student, float>) {
      // The gradient is a multiple of the exponentials. A float32 gradient's memory can hold them
      // in the meantime, so that they are not recomputed.
      SpanMaxima kept;
      if (has_gradient && general.gradient.type == Type::float32 &&
          general.columns <= span * std::ssize(kept)) {
        const Statistics<float> statistics = whole_row_of(general, row, first_round(task, &kept));
        scale_exponentials(task, statistics, kept);
        return statistics;
      }
    }
    Statistics<float> statistics = whole_row_of(general, row, first_round(task));
    for (int entry = 0; entry < general.chosen.count; ++entry) general.gather_chosen(row, entry);
    if (general.spec.second_round) statistics = second_round(statistics);
    if (has_gradient) write_gradient(task, statistics, true);
    return statistics;
  }

  /// If `kept` is given, this stores the exponentials in the gradient, which may be the logits.
  template <class Kept = std::nullptr_t>
  [[gnu::noinline]] Statistics<float> first_round(const RowTask& task, Kept kept = nullptr) const {
    const Block block = Variant::narrow(general);
    const LossSpec& spec = block.spec;
    const Readers readers(block, row);
    const Merge<double> merge{spec, Fields::first_round};
    Statistics<double> total = merge.identity();
    // Read the label's logit first, since the exponentials may overwrite it.
    Statistics<float> at_label;
    if (const int label = block.label_column(task); label != no_column)
      block.read_label(row, label, at_label);
    for (int begin = 0; begin < block.columns; begin += span) {
      const int end = std::min(begin + span, block.columns);
      const SetAside set_aside = block.set_aside(task, begin);
      // Starting from the running maximum lets most spans merge without rescaling.
      Statistics<float> part = maxima(readers, begin, end, set_aside, total);
      const auto keep = [&](int column, const Shifted<HostLanes>& shifted) KLOSS_LAMBDA_INLINE {
        if constexpr (!std::is_null_pointer_v<Kept>) {
          (*kept)[begin / span] = part.student_max;
          exponentials_row().store(column, shifted.exp * shifted.slope);
        }
      };
      accumulate(readers, Fields::first_round, begin, end, part, set_aside, keep);
      merge.join(total, part);
    }
    Statistics<float> result;
    copy_fields(spec, Fields::first_round, result, total);
    result.label_logit = at_label.label_logit;
    result.teacher_label_logit = at_label.teacher_label_logit;
    return result;
  }

  [[gnu::noinline]] Statistics<float> second_round(Statistics<float> statistics) const {
    const Block block = Variant::narrow(general);
    if (!block.spec.second_round) return statistics;
    const Readers readers(block, row);
    const Merge<double> merge{block.spec, Fields::second_round};
    Statistics<double> total = merge.identity();
    for (int begin = 0; begin < block.columns; begin += span) {
      const int end = std::min(begin + span, block.columns);
      accumulate(readers, Fields::second_round, begin, end, statistics, {}, [](auto&&...) {});
      merge.join(total, statistics);
    }
    copy_fields(block.spec, Fields::second_round, statistics, total);
    return statistics;
  }

  /// If the row is `cached`, the memory bus is idle, so this prefetches the next row.
  [[gnu::noinline]] void write_gradient(const RowTask& task, const Statistics<float>& statistics,
                                        bool cached) const {
    const Block block = Variant::narrow(general);
    const Readers readers(block, row);
    const Readers next(block, cached ? next_row : row);
    const VectorRow target(block.gradient, row, block.columns);
    const RowGradient gradient = block.gradient_of(task, statistics);
    const int label = block.label_column(task);
    for (int column = 0; column < block.columns; column += width) {
      next.template prefetch<2>(column, cached ? 0 : prefetch_bytes);
      target.prefetch<3>(column, 2048);
      Chunk<HostLanes> chunk = readers.load(column);
      chunk.label_lane = label - column;
      HostLanes values = gradient.at(chunk);
      if (block.accumulate) values = values + target.load(column);
      target.store(column, values);
    }
  }

  [[gnu::noinline]] void scale_exponentials(const RowTask& task,
                                            const Statistics<float>& statistics,
                                            const SpanMaxima& kept) const {
    const Block block = Variant::narrow(general);
    const VectorRow exponentials = exponentials_row();
    const RowGradient gradient = block.gradient_of(task, statistics);
    const Shifter shifter(block.spec, statistics);
    for (int begin = 0; begin < block.columns; begin += span) {
      const float factor =
          gradient.exp_factor() * shifter.rescaling(Statistics<float>{kept[begin / span]}).exp;
      for (int column = begin; column < std::min(begin + span, block.columns); column += width) {
        exponentials.store(column, exponentials.load(column) * factor);
      }
    }
    if (const int label = block.label_column(task); label != no_column) {
      *reinterpret_cast<float*>(block.gradient.at(row, label)) =
          gradient.at_column(statistics.label_logit, task.label.column, task.label);
    }
  }

  KLOSS_INLINE VectorRow exponentials_row() const {
    return {{general.gradient.data, general.gradient.pitch, Type::float32}, row, general.columns};
  }

  /// The maxima of the columns [begin, end), or those of `floor` if they are higher.
  static KLOSS_INLINE Statistics<float> maxima(const Readers& readers, int begin, int end,
                                               SetAside set_aside,
                                               const Statistics<double>& floor) {
    HostLanes student = floor.student_max;
    HostLanes teacher = floor.teacher_max;
    for (int column = begin; column < end; column += width) {
      Chunk<HostLanes> chunk = readers.load(column);
      set_aside.remove_from(chunk);
      student = at_least(chunk.student, student);
      if (readers.block.spec.has_teacher()) teacher = at_least(chunk.teacher, teacher);
    }
    return {student.greatest(), teacher.greatest()};
  }

  /// Replaces the sums of `round` in `statistics` by those of the columns [begin, end).
  template <class Use>
  static KLOSS_INLINE void accumulate(const Readers& readers, Fields round, int begin, int end,
                                      Statistics<float>& statistics, SetAside set_aside, Use use) {
    const LossSpec& spec = readers.block.spec;
    const Accumulator accumulator(spec, round, statistics);
    Statistics<Floats> sums;
    for (int column = begin; column < end; column += width) {
      readers.template prefetch<3>(column, prefetch_bytes);
      Chunk<HostLanes> chunk = readers.load(column);
      if (round == Fields::first_round) set_aside.remove_from(chunk);
      use(column, accumulator.add(chunk, sums));
    }
    for_each_field(
        spec, sums_of(round),
        []<class Field>(auto, Field& field, const auto& lanes) KLOSS_LAMBDA_INLINE {
          if constexpr (std::is_integral_v<Field>) {
            field = lanes;
          } else if constexpr (sizeof lanes > sizeof field) {
            field = Math<Floats>::sum(lanes);
          }
        },
        statistics, sums);
  }
};

}  // namespace kloss::detail
