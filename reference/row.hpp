// The terms of one row, each as its formula reads.
#pragma once

#include <algorithm>
#include <limits>

#include "kloss/reference.hpp"

namespace kloss::reference {

inline constexpr double infinity = std::numeric_limits<double>::infinity();
inline constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

inline constexpr double loss_relative = 1e-5;
inline constexpr double loss_absolute = 2e-6;
inline constexpr double gradient_relative = 3e-5;
/// Of a label's loss and gradient, however near 0 they are.
inline constexpr double label_relative = 1e-4;

/// One summand of a gradient's formula.
inline Value summand(double value) { return {value, gradient_relative * std::abs(value)}; }

/// A summand that is itself a loss (L, H or a KL), and so has a loss's absolute error.
inline Value loss_summand(double value) {
  return {value, gradient_relative * std::abs(value) + loss_absolute};
}

inline Value loss(double value, double magnitude = 0) {
  return {value, loss_relative * std::max(std::abs(value), magnitude) + loss_absolute};
}

inline Value operator+(Value a, const Value& b) { return a += b; }

/// softmax(u), as logarithms. All NaN if u holds NaN or +inf, or nothing but -inf.
struct Distribution {
  std::vector<double> logs;
  double log_sum_exp;

  explicit Distribution(const std::vector<double>& u, double temperature = 1) : logs(u.size()) {
    const auto top = std::max_element(u.begin(), u.end());
    const double largest = *top;
    // The largest adds 1, beside which the others' sum might be lost.
    double others = 0 * largest;
    for (auto each = u.begin(); each != u.end(); ++each)
      others += each == top ? 0 : std::exp((*each - largest) / temperature);
    for (std::size_t j = 0; j < u.size(); ++j) {
      logs[j] = (u[j] - largest) / temperature - std::log1p(others);
    }
    log_sum_exp = largest / temperature + std::log1p(others);
  }

  bool valid() const { return !std::isnan(log_sum_exp); }
  double operator[](std::size_t j) const { return std::exp(logs[j]); }

  /// The mean of `f(j)`, in which 0 log 0 is 0, and any chance of +inf is +inf.
  template <class F>
  double mean(F f) const {
    double sum = 0;
    for (std::size_t j = 0; j < logs.size(); ++j) {
      if (logs[j] == -infinity) continue;
      const double value = f(j);
      sum += std::isinf(value) ? value : (*this)[j] * value;
    }
    return sum;
  }

  /// q_j times `factor`, which may be infinite where q_j is 0.
  Value times(std::size_t j, const Value& factor) const {
    return logs[j] == -infinity ? Value{} : (*this)[j] * factor;
  }
};

/// A term's value, and its derivatives by u. Without those it adds no gradient, whatever its
/// factor.
struct RowTerm {
  double value = 0;
  std::vector<Value> gradient;
  double magnitude = 0;  ///< of the value's summands, if they may cancel
  bool of_label = false;

  RowTerm() = default;
  template <class Derivative>
  RowTerm(double of_row, const Distribution& q, Derivative derivative) : value(of_row) {
    gradient.reserve(q.logs.size());
    for (std::size_t j = 0; j < q.logs.size(); ++j) gradient.push_back(derivative(j));
  }
};

inline RowTerm undefined(double value, const Distribution& q) {
  return {value, q, [](std::size_t) { return Value{not_a_number}; }};
}

inline RowTerm no_term(const Distribution& q) {
  return {0, q, [](std::size_t) { return Value{}; }};
}

inline bool are_all_zero(const std::vector<double>& log_probs) {
  return std::all_of(log_probs.begin(), log_probs.end(),
                     [](double each) { return each == -infinity; });
}

/// q_j, less 1 in the label's column.
inline Value less_one_hot(const Distribution& q, std::size_t j, std::size_t label) {
  if (j != label) return summand(q[j]);
  const double value = std::expm1(q.logs[j]);
  return {value, std::min(gradient_relative * (1 + q[j]), label_relative * std::abs(value))};
}

inline RowTerm label_cross_entropy(const Distribution& q, std::size_t label, double smoothing,
                                   const std::vector<double>& class_weights) {
  const std::size_t size = q.logs.size();
  std::vector<double> target(size);
  double total = 0;
  double value = 0;
  for (std::size_t j = 0; j < size; ++j) {
    target[j] = (j == label ? 1 - smoothing : 0) + smoothing / static_cast<double>(size);
    if (!class_weights.empty() && target[j] != 0) target[j] *= class_weights[j];
    total += target[j];
    if (target[j] != 0) value -= target[j] * q.logs[j];
  }
  RowTerm term(value, q, [&](std::size_t j) {
    return smoothing == 0 ? total * less_one_hot(q, j, label)
                          : summand(total * q[j]) + summand(-target[j]);
  });
  term.of_label = smoothing == 0;
  return term;
}

inline RowTerm label_log_prob(const Distribution& q, std::size_t label) {
  RowTerm term(q.logs[label], q, [&](std::size_t j) { return -1 * less_one_hot(q, j, label); });
  term.of_label = true;
  return term;
}

inline RowTerm row_log_sum_exp(const Distribution& q) {
  return {q.log_sum_exp, q, [&](std::size_t j) { return summand(q[j]); }};
}

inline RowTerm row_z_loss(const Distribution& q) {
  return {q.log_sum_exp * q.log_sum_exp, q,
          [&](std::size_t j) { return 2 * q[j] * loss_summand(q.log_sum_exp); }};
}

inline RowTerm row_entropy(const Distribution& q) {
  const double value = -q.mean([&](std::size_t j) { return q.logs[j]; });
  return {value, q,
          [&](std::size_t j) { return q.times(j, summand(-q.logs[j]) + loss_summand(-value)); }};
}

/// -sum p log q, less the entropy of p if `relative`.
inline RowTerm teacher_cross_entropy(const Distribution& p, const Distribution& q, bool relative) {
  const double value =
      p.mean([&](std::size_t j) { return (relative ? p.logs[j] : 0) - q.logs[j]; });
  return {value, q, [&](std::size_t j) { return summand(q[j]) + summand(-p[j]); }};
}

/// KL(q, r) for a fixed r, given by its logarithms.
inline RowTerm reverse_kl(const Distribution& q, const std::vector<double>& log_r) {
  const double value = q.mean([&](std::size_t j) { return q.logs[j] - log_r[j]; });
  if (std::isinf(value)) return undefined(value, q);
  return {value, q, [&](std::size_t j) {
            return q.times(j, summand(q.logs[j]) + summand(-log_r[j]) + loss_summand(-value));
          }};
}

inline double log_mixture(double beta, double log_p, double log_q) {
  const double larger = std::max(log_p, log_q);
  if (larger == -infinity) return larger;
  return larger + std::log(beta * std::exp(log_p - larger) + (1 - beta) * std::exp(log_q - larger));
}

/// The mixture's own dependence on q cancels in the gradient.
inline RowTerm jsd(const Distribution& p, const Distribution& q, double beta) {
  if (beta == 0) return teacher_cross_entropy(p, q, true);
  if (beta == 1) return reverse_kl(q, p.logs);
  std::vector<double> log_m(q.logs.size());
  for (std::size_t j = 0; j < log_m.size(); ++j) log_m[j] = log_mixture(beta, p.logs[j], q.logs[j]);
  const RowTerm student = reverse_kl(q, log_m);
  const double teacher = p.mean([&](std::size_t j) { return p.logs[j] - log_m[j]; });
  return {beta * teacher + (1 - beta) * student.value, q,
          [&](std::size_t j) { return (1 - beta) * student.gradient[j]; }};
}

/// Of q - p. Where they differ by no more than their own tolerance, float32 may find any.
inline Value sign_of(double log_p, double log_q) {
  const double log_ratio = log_q == log_p ? 0 : log_q - log_p;
  if (std::abs(log_ratio) < 1e-13) return {};
  return summand(log_ratio > 0 ? 1 : -1) +
         Value{0, std::abs(log_ratio) < gradient_relative ? 2.0 : 0};
}

inline RowTerm total_variation(const Distribution& p, const Distribution& q) {
  std::vector<Value> signs(q.logs.size());
  double value = 0;
  Value mean = loss_summand(0);
  for (std::size_t j = 0; j < signs.size(); ++j) {
    value += std::abs(q[j] - p[j]) / 2;
    signs[j] = sign_of(p.logs[j], q.logs[j]);
    mean += q.times(j, signs[j]);
  }
  return {value, q, [&](std::size_t j) { return 0.5 * q.times(j, signs[j] + -1 * mean); }};
}

}  // namespace kloss::reference
