#pragma once

#include <random>

#include "support/layout.hpp"

namespace kloss::test {

/// Seeded draws that are the same with every standard library.
class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  double uniform(double low, double high) {
    return low + (high - low) * static_cast<double>(engine_() >> 11) * 0x1p-53;
  }
  /// In [0, count).
  int below(std::size_t count) { return static_cast<int>(engine_() % count); }
  bool chance(double probability) { return uniform(0, 1) < probability; }
  double normal();
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

  std::vector<double> vector(std::size_t size, double low, double high);
  Matrix matrix(std::size_t rows, std::size_t columns, double spread = 2);
  std::vector<std::int64_t> labels(std::size_t rows, std::size_t vocab_size);

  /// Any options, on logits of this shape, with or without a teacher.
  Problem problem(std::size_t rows, std::size_t vocab_size, bool teacher);
  Layout layout();

  /// Multiples of 1/16, so that any order of summation gives the same logits.
  reference::Linear layer(std::size_t rows, std::size_t width, std::size_t features);
  /// As `problem`, with a linear student, a linear teacher, or both.
  Problem linear_problem(std::size_t rows, std::size_t vocab_size);
  Layout linear_layout();
  /// Any options, on a layer whose exponentials can be stored. Some have hard rows.
  Problem exponentials_problem(std::size_t rows, std::size_t vocab_size);
  Layout exponentials_layout();
  /// Any options that allow float16 distances, on layers for which those are exact.
  std::pair<Problem, Layout> distances_case(std::size_t rows, std::size_t vocab_size);
  /// A linear or a `produced` problem, with its layout, and one of `budgets`.
  std::pair<Problem, Layout> linear_case(bool produced, std::size_t rows, std::size_t vocab_size,
                                         std::initializer_list<double> budgets);

  /// Adds a top-k to find, or the moments. Without a teacher, also ids to score or a teacher's.
  void add_chosen(Problem& problem, Layout& layout);
  /// Restricts the softmax of a problem without a teacher. It adds labels if there are none.
  void add_among(Problem& problem, Layout& layout);

 private:
  reference::Transform transform(std::size_t rows, std::vector<double>& row_temperatures);
  Placement placement();
  Matrix logits(std::size_t rows, std::size_t vocab_size, std::size_t padding);
  void add_labels(Problem& problem, std::size_t vocab_size);
  void add_teacher(Problem& problem, std::size_t vocab_size);
  void replace_by_layer(Problem& problem, Matrix& logits, std::size_t vocab_size,
                        std::size_t features, std::optional<reference::Linear>& made);
  void add_reduction(Problem& problem);
  void choose_divergence(Problem& problem);
  std::vector<std::int64_t> distinct_ids(const Problem& problem, std::size_t row,
                                         std::size_t vocab_size, std::size_t count);
  void add_top_k_teacher(Problem& problem);

  std::mt19937_64 engine_;
};

/// The widest row that is one team's, if student and teacher take so many bytes together.
std::size_t slice_width(int bytes_per_column);

/// Widths on both sides of each boundary between lanes, chunks, spans, teams and slices.
std::vector<std::size_t> boundary_widths();

inline constexpr reference::Divergence divergences[] = {
    reference::Divergence::cross_entropy, reference::Divergence::forward_kl,
    reference::Divergence::reverse_kl, reference::Divergence::jsd, reference::Divergence::tvd};

}  // namespace kloss::test
