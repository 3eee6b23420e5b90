#include <stdexcept>
#include <string>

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
    return (problem_.mask.empty() || problem_.mask[row]) &&
           (!problem_.labels || (*problem_.labels)[row] != problem_.ignore_index);
  }

  std::size_t label(std::size_t row) const {
    const std::int64_t value = problem_.labels ? (*problem_.labels)[row] : 0;
    if (value < 0 || value >= static_cast<std::int64_t>(vocab_size_)) {
      throw std::out_of_range("label " + std::to_string(value) + " in row " + std::to_string(row));
    }
    return value;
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

  double softening() const {
    return problem_.divergence_temperature * problem_.distillation_temperature;
  }

  RowTerm divergence_term(std::size_t row, const std::vector<double>& u) const {
    const Transform transform =
        in_row(problem_.teacher_transform, problem_.teacher_row_temperatures, row);
    std::vector<double> teacher(vocab_size_);
    for (std::size_t j = 0; j < vocab_size_; ++j) {
      const double value = problem_.teacher(row, j);
      teacher[j] = problem_.teacher_is_probabilities ? std::log(value) : logit(transform, value);
    }
    const Distribution p(teacher, problem_.distillation_temperature);
    const Distribution q(u, softening());
    if (!p.valid()) return undefined(not_a_number, q);
    RowTerm term;
    switch (problem_.divergence) {
      case Divergence::cross_entropy: term = teacher_cross_entropy(p, q, false); break;
      case Divergence::forward_kl: term = teacher_cross_entropy(p, q, true); break;
      case Divergence::reverse_kl: term = reverse_kl(q, p.logs); break;
      case Divergence::jsd: term = jsd(p, q, problem_.beta); break;
      case Divergence::tvd: term = total_variation(p, q); break;
      case Divergence::none: break;
    }
    for (Value& value : term.gradient) value = 1 / softening() * value;
    return term;
  }

  RowTerm row_term(int term, std::size_t row, const std::vector<double>& u,
                   const Distribution& q) const {
    if (!q.valid()) return undefined(not_a_number, q);
    switch (term) {
      case cross_entropy:
        return label_cross_entropy(q, label(row), problem_.label_smoothing, problem_.class_weights);
      case z_loss: return row_z_loss(q);
      case log_sum_exp: return row_log_sum_exp(q);
      case log_prob: return label_log_prob(q, label(row));
      case entropy: return row_entropy(q);
      default: return divergence_term(row, u);
    }
  }

  bool has_row_upstream() const {
    return std::any_of(problem_.row_upstream.begin(), problem_.row_upstream.end(),
                       [](const auto& values) { return !values.empty(); });
  }

  bool no_gradient() const { return result_.count == 0 && !has_row_upstream(); }

  void add_row(std::size_t row) {
    const Transform transform = in_row(problem_.transform, problem_.row_temperatures, row);
    std::vector<double> u(vocab_size_);
    double largest = -infinity;
    result_.argmax[row] = 0;
    for (std::size_t j = 0; j < vocab_size_; ++j) {
      const double x = problem_.logits(row, j);
      u[j] = logit(transform, x);
      if (x > largest) {
        largest = x;
        result_.argmax[row] = static_cast<std::int64_t>(j);
      }
    }
    const Distribution q(u);
    const double row_weight = at(problem_.row_weights, row, 1);
    const double upstream = at(problem_.upstream, row, has_row_upstream() ? 0 : 1);

    for (int term = 0; term < term_count; ++term) {
      if (!problem_.has(static_cast<Term>(term))) continue;
      const RowTerm part = row_term(term, row, u, q);
      const Value value{part.value, loss_relative * std::abs(part.value) + loss_absolute};
      result_.rows[term][row] = value;
      if (weight(term) != 0) result_.row_loss[row] += row_weight * (weight(term) * value);

      double factor = at(problem_.row_upstream[term], row, 0);
      if (denominators_[term] != 0 && !std::isinf(denominators_[term])) {
        result_.reduced[term] += row_weight / denominators_[term] * value;
        if (weight(term) != 0) factor += upstream * row_weight * weight(term) / denominators_[term];
      }
      // A row without a distribution spoils any gradient that is asked of it, even times 0.
      if (factor == 0 && (q.valid() || no_gradient())) continue;
      note_size(transform, factor, part.value);
      for (std::size_t j = 0; j < vocab_size_; ++j) {
        const double slope = logit_slope(transform, problem_.logits(row, j));
        result_.gradient(row, j) += factor * slope * part.gradient[j];
      }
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
    const bool rounded_apart = layer.format == Format::bfloat16 && !problem_.has(divergence) &&
                               (problem_.label_smoothing > 0 || weight(entropy) != 0 ||
                                !problem_.row_upstream[entropy].empty());
    for (std::size_t row = 0; row < rows_; ++row) {
      if (kept(row) && !no_gradient())
        add_layer_gradients(layer, row, vocab_size_, least_error, rounded_apart, result_);
    }
  }

  const Problem& problem_;
  std::size_t rows_;
  std::size_t vocab_size_;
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
