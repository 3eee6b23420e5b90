// What kloss computes, in serial double precision, with how far kloss may be from it.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace kloss::reference {

/// An exact value, and the error allowed to float32 arithmetic before the result is stored.
struct Value {
  double exact = 0;
  double tolerance = 0;
  bool may_be_nan = false;  ///< a summand is 0 times infinity, which a call may leave out or not

  Value& operator+=(const Value& other) {
    exact += other.exact;
    tolerance += other.tolerance;
    may_be_nan |= other.may_be_nan;
    return *this;
  }
  friend Value operator*(double factor, const Value& value) {
    return {factor * value.exact, std::abs(factor) * value.tolerance};
  }
};

/// Row-major.
template <class T>
struct Table {
  std::size_t rows = 0;
  std::size_t columns = 0;
  std::vector<T> values;

  Table() = default;
  Table(std::size_t height, std::size_t width, const T& fill = {})
      : rows(height), columns(width), values(height * width, fill) {}
  Table(std::initializer_list<std::vector<T>> lines)
      : rows(lines.size()), columns(rows == 0 ? 0 : lines.begin()->size()) {
    for (const auto& line : lines) values.insert(values.end(), line.begin(), line.end());
  }

  T& operator()(std::size_t row, std::size_t column) { return values[row * columns + column]; }
  const T& operator()(std::size_t row, std::size_t column) const {
    return values[row * columns + column];
  }
};
using Matrix = Table<double>;

struct Transform {
  double scale = 1;
  std::optional<double> softcap{};
  double temperature = 1;
};

enum class Format { float32, bfloat16, float16 };

struct Linear {
  Matrix hidden;
  Matrix weight;
  std::vector<double> bias{};
  bool round_logits = false;
  // How the layer and its weight's gradient are stored, on which the tolerances depend.
  Format format = Format::float32;
  Format weight_gradient_format = Format::float32;
  /// In how many parts that gradient is summed: at most this, and 1 if the budget holds all logits.
  int weight_gradient_parts = 16;
};

enum Term { cross_entropy, z_loss, log_sum_exp, log_prob, entropy, divergence, term_count };

template <class T>
using Terms = std::array<T, term_count>;

enum class Divergence { none, cross_entropy, forward_kl, reverse_kl, jsd, tvd };
enum class Reduction { none, sum, mean };
enum class Tail { bucket, drop, zero, renormalize };

/// The members mean what their namesakes in kloss.hpp do. An empty vector is an absent argument.
struct Problem {
  Matrix logits{};
  std::optional<std::vector<std::int64_t>> labels{};
  Matrix teacher{};
  bool teacher_is_probabilities = false;
  std::vector<bool> mask{};
  std::vector<double> row_weights{};
  std::vector<double> class_weights{};
  std::int64_t ignore_index = -100;

  Terms<double> weights{1, 0, 0, 0, 0, 1};  ///< a term without its targets is absent
  double label_smoothing = 0;
  Divergence divergence = Divergence::none;
  double beta = 0.5;
  Transform transform{};
  Transform teacher_transform{};
  std::optional<std::size_t> vocab_size{};
  Reduction reduction = Reduction::mean;
  std::optional<double> divisor{};

  std::vector<double> upstream{};  ///< of the loss: one value, or one for each row
  Terms<std::vector<double>> row_upstream{};

  std::optional<Linear> linear{};          ///< in place of `logits`
  std::optional<Linear> teacher_linear{};  ///< in place of `teacher`
  double distillation_temperature = 1;     ///< divides both models' u, for the divergence alone
  // In place of each transform's temperature.
  std::vector<double> row_temperatures{};
  std::vector<double> teacher_row_temperatures{};

  Table<std::int64_t> ids{};
  Matrix teacher_log_probs{};
  Tail tail = Tail::bucket;
  double tail_floor = 1e-8;
  Matrix log_probs_upstream{};
  std::size_t top_count = 0;  ///< the columns of Result::top_ids
  Table<std::int64_t> among{};
  /// For a `renormalize` tail: nothing else is asked for, so the other columns are not read.
  bool reads_only_ids = false;

  bool has(Term term) const;
};

struct Result {
  Value loss;  ///< with Reduction::none, the sum of `row_loss`
  std::vector<Value> row_loss;
  Terms<std::vector<Value>> rows;
  Terms<Value> reduced;
  std::vector<std::int64_t> argmax;
  std::int64_t count = 0;
  Table<Value> gradient;
  // These are empty without Problem::linear.
  Table<Value> hidden_gradient;
  Table<Value> weight_gradient;
  std::vector<Value> bias_gradient;

  Table<Value> log_probs;
  std::vector<Value> mean_logit;
  std::vector<Value> log_sum_squares;
  Table<std::int64_t> top_ids;
  Table<Value> top_log_probs;
};

/// Throws std::out_of_range for a kept row whose label or id is outside the vocabulary, or whose
/// top-k teacher has too much probability.
Result evaluate(const Problem& problem);

/// The nearest number of the format, ties to even.
double round_to(Format format, double value);

/// The spacing of the format's numbers around `value`.
double unit_in_last_place(Format format, double value);

/// Whether `stored` is as near to `expected` as kloss promises: its tolerance and one unit in the
/// last place. NaN matches only NaN; below 1e-30, 0 is near enough.
bool matches(const Value& expected, double stored, Format format = Format::float32);

}  // namespace kloss::reference
