#include <set>
#include <stdexcept>
#include <string>

#include "chosen.hpp"
#include "kloss/reference.hpp"
#include "layer.hpp"
#include "row.hpp"

namespace kloss::reference {
namespace {

double logit(const Transform& transform, double x) {
  const double scaled = transform.scale * x;
  const auto& cap = transform.softcap;
  return (cap ? *cap * std::tanh(scaled / *cap) : scaled) / transform.temperature;
}

double logit_slope(const Transform& transform, double x) {
  const double cosh = transform.softcap ? std::cosh(transform.scale * x / *transform.softcap) : 1;
  return transform.scale / transform.temperature / cosh / cosh;
}

double at(const std::vector<double>& values, std::size_t row, double absent) {
  return values.empty() ? absent : values[values.size() == 1 ? 0 : row];
}

Transform in_row(Transform transform, const std::vector<double>& temperatures, std::size_t row) {
  transform.temperature = at(temperatures, row, transform.temperature);
  return transform;
}

class Evaluation {
 public:
  explicit Evaluation(const Problem& problem)
      : problem_(problem),
        rows_(problem.logits.rows),
        vocab_size_(problem.vocab_size.value_or(problem.logits.columns)) {}

  Result run() {
    result_.row_loss.resize(rows_);
    for (auto& values : result_.rows) values.resize(rows_);
    result_.argmax.assign(rows_, -1);
    result_.gradient = Table<Value>(rows_, problem_.logits.columns);
    result_.log_probs = {rows_, problem_.ids.columns};
    result_.mean_logit.resize(rows_);
    result_.log_sum_squares.resize(rows_);
    result_.top_ids = {rows_, problem_.top_count, -1};
    result_.top_log_probs = {rows_, problem_.top_count};
    find_denominators();
    for (std::size_t row = 0; row < rows_; ++row) {
      if (kept(row)) add_row(row);
    }
    for (int term = 0; term < term_count; ++term) {
      if (weight(term) != 0) result_.loss += weight(term) * result_.reduced[term];
    }
    if (problem_.linear) add_layer(*problem_.linear);
    return std::move(result_);
  }

 private:
  double weight(int term) const {
    return problem_.has(static_cast<Term>(term)) ? problem_.weights[term] : 0;
  }

  bool kept(std::size_t row) const {
    bool taught = !has_top_k();
    for (std::size_t i = 0; i < problem_.ids.columns; ++i) taught |= problem_.ids(row, i) != -1;
    return taught && (problem_.mask.empty() || problem_.mask[row]) &&
           (!problem_.labels || (*problem_.labels)[row] != problem_.ignore_index);
  }

  std::size_t label(std::size_t row) const {
    return column("label ", problem_.labels ? (*problem_.labels)[row] : 0, row);
  }

  std::size_t column(const char* name, std::int64_t value, std::size_t row) const {
    if (value < 0 || value >= static_cast<std::int64_t>(vocab_size_)) {
      throw std::out_of_range(name + std::to_string(value) + " in row " + std::to_string(row));
    }
    return value;
  }

  /// Calls `use(place, column)` for each id that is not padding.
  template <class Use>
  void for_each_id(std::size_t row, Use use) const {
    for (std::size_t i = 0; i < problem_.ids.columns; ++i) {
      if (problem_.ids(row, i) != -1) use(i, column("id ", problem_.ids(row, i), row));
    }
  }

  /// The columns that the row's softmax runs over, in rising order.
  std::vector<std::size_t> classes_of(std::size_t row) const {
    std::vector<std::size_t> all(vocab_size_);
    std::iota(all.begin(), all.end(), 0);
    if (problem_.among.columns == 0) return all;
    std::set<std::size_t> listed{label(row)};
    for (std::size_t i = 0; i < problem_.among.columns; ++i) {
      if (problem_.among(row, i) != -1) listed.insert(column("id ", problem_.among(row, i), row));
    }
    return {listed.begin(), listed.end()};
  }

  /// Whether a call needs each of the row's logits.
  std::vector<bool> read_columns(std::size_t row) const {
    std::vector<bool> is_read(vocab_size_);
    if (problem_.reads_only_ids) {
      for_each_id(row, [&](std::size_t /*place*/, std::size_t j) { is_read[j] = true; });
    } else {
      for (const std::size_t j : classes_of(row)) is_read[j] = true;
    }
    return is_read;
  }

  void find_denominators() {
    double count = 0;
    double label_weights = 0;
    for (std::size_t row = 0; row < rows_; ++row) {
      if (!kept(row)) continue;
      count += 1;
      label_weights += at(problem_.class_weights, label(row), 1);
    }
    denominators_.fill(problem_.divisor.value_or(1));
    if (problem_.reduction == Reduction::mean && !problem_.divisor) {
      denominators_.fill(count);
      denominators_[cross_entropy] = label_weights;
    }
    if (denominators_[cross_entropy] == 0 && weight(cross_entropy) != 0) denominators_.fill(0);
    result_.count = denominators_[z_loss] == 0 ? 0 : static_cast<std::int64_t>(count);
  }

  double softening() const { return problem_.distillation_temperature; }

  bool has_top_k() const { return problem_.teacher_log_probs.columns > 0; }

  RowTerm divergence_term(std::size_t row, const std::vector<double>& u) const {
    const Distribution q(u, softening());
    RowTerm term = has_top_k() ? from_top_k(row, u, q) : from_all_columns(row, q);
    for (Value& value : term.gradient) value = 1 / softening() * value;
    return term;
  }

  RowTerm from_top_k(std::size_t row, const std::vector<double>& u, const Distribution& q) const {
    std::vector<std::size_t> columns;
    std::vector<double> log_probs;
    for_each_id(row, [&](std::size_t i, std::size_t j) {
      columns.push_back(j);
      log_probs.push_back(problem_.teacher_log_probs(row, i));
    });
    return top_k_divergence(problem_, columns, log_probs, u, q, softening());
  }

  RowTerm from_all_columns(std::size_t row, const Distribution& q) const {
    const Transform transform =
        in_row(problem_.teacher_transform, problem_.teacher_row_temperatures, row);
    std::vector<double> teacher(vocab_size_);
    for (std::size_t j = 0; j < vocab_size_; ++j) {
      const double value = problem_.teacher(row, j);
      teacher[j] = problem_.teacher_is_probabilities ? std::log(value) / transform.temperature
                                                     : logit(transform, value);
    }
    if (problem_.teacher_is_probabilities && are_all_zero(teacher)) return {};
    const Distribution p(teacher, problem_.distillation_temperature);
    if (!p.valid()) return undefined(not_a_number, q);
    switch (problem_.divergence) {
      case Divergence::cross_entropy: return teacher_cross_entropy(p, q, false);
      case Divergence::forward_kl: return teacher_cross_entropy(p, q, true);
      case Divergence::reverse_kl: return reverse_kl(q, p.logs);
      case Divergence::jsd: return jsd(p, q, problem_.beta);
      case Divergence::tvd: return total_variation(p, q);
      case Divergence::none: break;
    }
    return {};
  }

  RowTerm row_term(int term, std::size_t row, const std::vector<double>& u,
                   const Distribution& q) const {
    if (!q.valid()) return undefined(not_a_number, q);
    const auto place = std::find(classes_.begin(), classes_.end(), label(row)) - classes_.begin();
    std::vector<double> class_weights(problem_.class_weights.empty() ? 0 : classes_.size());
    for (std::size_t i = 0; i < class_weights.size(); ++i)
      class_weights[i] = problem_.class_weights[classes_[i]];
    switch (term) {
      case cross_entropy:
        return label_cross_entropy(q, place, problem_.label_smoothing, class_weights);
      case z_loss: return row_z_loss(q);
      case log_sum_exp: return row_log_sum_exp(q);
      case log_prob: return label_log_prob(q, place);
      case entropy: return row_entropy(q);
      default: return divergence_term(row, u);
    }
  }

  bool has_row_upstream() const {
    return problem_.log_probs_upstream.columns > 0 ||
           std::any_of(problem_.row_upstream.begin(), problem_.row_upstream.end(),
                       [](const auto& values) { return !values.empty(); });
  }

  bool no_gradient() const { return result_.count == 0 && !has_row_upstream(); }

  void add_row(std::size_t row) {
    const Transform transform = in_row(problem_.transform, problem_.row_temperatures, row);
    classes_ = classes_of(row);
    const std::vector<bool> is_read = read_columns(row);
    std::vector<double> u;
    double largest = -infinity;
    result_.argmax[row] = 0;
    for (const std::size_t j : classes_) {
      const double x = problem_.logits(row, j);
      u.push_back(is_read[j] ? logit(transform, x) : -infinity);
      if (x > largest) {
        largest = x;
        result_.argmax[row] = static_cast<std::int64_t>(j);
      }
    }
    const Distribution q(u);
    if (has_top_k()) expect_log_probs(problem_, row);
    const double row_weight = at(problem_.row_weights, row, 1);
    const double upstream = at(problem_.upstream, row, has_row_upstream() ? 0 : 1);

    for (int term = 0; term < term_count; ++term) {
      if (!problem_.has(static_cast<Term>(term))) continue;
      const RowTerm part = row_term(term, row, u, q);
      Value value = loss(part.value, part.magnitude);
      if (part.of_label) {
        // A value below the normal floats may be flushed to 0, which a huge row weight would show.
        const double size = std::abs(value.exact);
        const bool is_normal = size >= std::numeric_limits<float>::min();
        value.tolerance = std::min(value.tolerance, is_normal ? label_relative * size : size);
      }
      result_.rows[term][row] = value;
      if (weight(term) != 0) result_.row_loss[row] += row_weight * (weight(term) * value);

      double factor = at(problem_.row_upstream[term], row, 0);
      if (denominators_[term] != 0 && !std::isinf(denominators_[term])) {
        result_.reduced[term] += row_weight / denominators_[term] * value;
        if (weight(term) != 0) factor += upstream * row_weight * weight(term) / denominators_[term];
      }
      // A row without a distribution spoils any gradient that is asked of it, even times 0.
      if (factor == 0 && (q.valid() || no_gradient())) continue;
      add_gradient(row, transform, factor, part);
    }
    add_log_probs(row, transform, q);
    add_likeliest(row, q);
    result_.mean_logit[row] = mean_logit(u, q);
    result_.log_sum_squares[row] = log_sum_squares(q);
  }

  void add_log_probs(std::size_t row, const Transform& transform, const Distribution& q) {
    RowTerm sum = no_term(q);
    Value total;
    for_each_id(row, [&](std::size_t i, std::size_t j) {
      result_.log_probs(row, i) = loss(q.logs[j]);
      if (problem_.log_probs_upstream.columns == 0) return;
      const double upstream = problem_.log_probs_upstream(row, i);
      sum.gradient[j] += summand(upstream);
      total += summand(upstream);
      sum.value += std::abs(upstream);
    });
    if (sum.value == 0) return;
    for (std::size_t j = 0; j < vocab_size_; ++j) sum.gradient[j] += -q[j] * total;
    add_gradient(row, transform, 1, sum);
  }

  void add_likeliest(std::size_t row, const Distribution& q) {
    if (problem_.top_count == 0) return;
    const double* const x = &problem_.logits(row, 0);
    const std::vector<std::size_t> columns = likeliest({x, x + vocab_size_}, problem_.top_count);
    for (std::size_t i = 0; i < problem_.top_count; ++i) {
      if (i < columns.size()) result_.top_ids(row, i) = static_cast<std::int64_t>(columns[i]);
      result_.top_log_probs(row, i) = loss(i < columns.size() ? q.logs[columns[i]] : -infinity);
    }
  }

  void add_gradient(std::size_t row, const Transform& transform, double factor,
                    const RowTerm& part) {
    note_size(transform, factor, part.value);
    const std::vector<bool> is_read = read_columns(row);
    for (std::size_t i = 0; i < part.gradient.size(); ++i) {
      const std::size_t j = classes_[i];
      if (!is_read[j]) continue;
      const double slope = logit_slope(transform, problem_.logits(row, j));
      result_.gradient(row, j) += factor * slope * part.gradient[i];
    }
  }

  void note_size(const Transform& transform, double factor, double value) {
    const double gain = transform.scale / transform.temperature / std::min(1.0, softening());
    const double size =
        std::abs(factor) * gain * (1 + (std::isfinite(value) ? std::abs(value) : 0));
    if (std::isfinite(size)) gradient_size_ = std::max(gradient_size_, size);
  }

  void add_layer(const Linear& layer) {
    result_.hidden_gradient = Table<Value>(rows_, layer.hidden.columns);
    result_.weight_gradient = Table<Value>(layer.weight.rows, layer.hidden.columns);
    result_.bias_gradient.resize(layer.weight.rows);
    // However it is scaled, float16 spans only 40 powers of two.
    const double least_error =
        1e-30 + (layer.format == Format::float16 ? 0x1p-32 * gradient_size_ : 0);
    // Smoothing and the entropy's gradient may be added to probabilities that have been rounded.
    const bool rounded_apart = layer.format == Format::bfloat16 &&
                               (!problem_.has(divergence) || has_top_k()) &&
                               (problem_.label_smoothing > 0 || weight(entropy) != 0 ||
                                !problem_.row_upstream[entropy].empty());
    for (std::size_t row = 0; row < rows_; ++row) {
      if (!kept(row) || no_gradient()) continue;
      const Value* const gradient = &result_.gradient(row, 0);
      const bool is_idle = std::all_of(gradient, gradient + vocab_size_,
                                       [](const Value& each) { return each.exact == 0; });
      add_layer_gradients(layer, row, is_idle ? std::vector<bool>(vocab_size_) : read_columns(row),
                          least_error, rounded_apart, result_);
    }
  }

  const Problem& problem_;
  std::size_t rows_;
  std::size_t vocab_size_;
  std::vector<std::size_t> classes_;  ///< of the row at hand
  Terms<double> denominators_{};
  double gradient_size_ = 0;  ///< about the largest that any element of the gradient could be
  Result result_;
};

}  // namespace

bool Problem::has(Term term) const {
  if (term == cross_entropy || term == log_prob) return labels.has_value();
  return term != reference::divergence || divergence != Divergence::none;
}

Result evaluate(const Problem& problem) {
  if (!problem.linear && !problem.teacher_linear) return Evaluation(problem).run();
  Problem stored = problem;
  if (problem.linear) stored.logits = logits_of(*problem.linear);
  if (problem.teacher_linear) stored.teacher = logits_of(*problem.teacher_linear);
  return Evaluation(stored).run();
}

}  // namespace kloss::reference
