// What a row gives at a few columns: those that ids name, and its likeliest.
#pragma once

#include <numeric>
#include <stdexcept>
#include <string>

#include "row.hpp"

namespace kloss::reference {

/// How far rounding may take a teacher's whole probability from 1.
inline constexpr double mass_slack = 0.05;

/// Where a top-k's probabilities are taken as they are, they may not sum to much over 1.
inline void expect_log_probs(const Problem& problem, std::size_t row) {
  if (problem.tail != Tail::bucket && problem.tail != Tail::drop) return;
  double mass = 0;
  for (std::size_t i = 0; i < problem.ids.columns; ++i) {
    const double p = problem.ids(row, i) < 0 ? 0 : std::exp(problem.teacher_log_probs(row, i));
    mass += p;
    if (p > 1 + mass_slack) {
      mass = p;
      break;
    }
  }
  if (mass > 1 + mass_slack)
    throw std::out_of_range("probabilities that sum to over 1.05 in row " + std::to_string(row));
}

/// One class's f(p, q), and q df/dq.
struct ClassTerm {
  double value = 0;
  Value slope{};
};

/// exp(log_weight) * value, in which 0 log 0 is 0, and any chance of +inf is +inf.
inline double expected(double log_weight, double value) {
  return log_weight == -infinity ? 0 : std::isinf(value) ? value : std::exp(log_weight) * value;
}

inline ClassTerm class_term(Divergence kind, double beta, double log_p, double log_q) {
  const double p = std::exp(log_p);
  const double q = std::exp(log_q);
  const auto q_log_ratio = [&](double log_other) {
    return log_q == -infinity ? Value{} : q * (loss_summand(log_q) + summand(-log_other));
  };
  if (kind == Divergence::cross_entropy) return {expected(log_p, -log_q), summand(-p)};
  if (kind == Divergence::forward_kl || (kind == Divergence::jsd && beta == 0))
    return {expected(log_p, log_p - log_q), summand(-p)};
  if (kind == Divergence::reverse_kl || (kind == Divergence::jsd && beta == 1))
    return {expected(log_q, log_q - log_p), q_log_ratio(log_p) + summand(q)};
  if (kind == Divergence::tvd) return {std::abs(q - p) / 2, q / 2 * sign_of(log_p, log_q)};
  const double log_m = log_mixture(beta, log_p, log_q);
  return {beta * expected(log_p, log_p - log_m) + (1 - beta) * expected(log_q, log_q - log_m),
          (1 - beta) * q_log_ratio(log_m)};
}

/// The divergence from a teacher with `log_probs` at `columns`, none of them padding. `u` and
/// `whole` are the student's, and the gradient is by u over its temperature.
inline RowTerm top_k_divergence(const Problem& problem, const std::vector<std::size_t>& columns,
                                std::vector<double> log_probs, const std::vector<double>& u,
                                const Distribution& whole, double temperature) {
  RowTerm term = no_term(whole);
  const Tail tail = problem.tail;
  if (tail == Tail::zero || tail == Tail::renormalize) {
    if (are_all_zero(log_probs)) return term;
    log_probs = Distribution(log_probs, temperature * problem.teacher_transform.temperature).logs;
  }
  double mass = 0;
  for (const double each : log_probs) mass += std::exp(each);

  // The student's distribution, and which of its columns are in the tail's class.
  Distribution q = whole;
  std::vector<bool> outside(u.size(), true);
  for (const std::size_t j : columns) outside[j] = false;
  if (tail == Tail::renormalize) {
    std::vector<double> inside(u.size(), -infinity);
    for (const std::size_t j : columns) inside[j] = u[j];
    q = Distribution(inside, temperature);
  }
  const auto spoiled = [&](double value) {
    RowTerm result = undefined(value, q);
    for (std::size_t j = 0; j < u.size(); ++j) {
      if (tail == Tail::renormalize && outside[j]) result.gradient[j] = {};
    }
    return result;
  };
  if (std::isnan(mass) || !q.valid()) return spoiled(not_a_number);

  Value slopes = loss_summand(0);
  const auto add_class = [&](double log_p, double log_q) {
    const ClassTerm each = class_term(problem.divergence, problem.beta, log_p, log_q);
    term.value += each.value;
    term.magnitude += std::abs(each.value) + loss_absolute / loss_relative * std::exp(log_p);
    slopes += each.slope;
    return each.slope;
  };
  for (std::size_t i = 0; i < columns.size(); ++i)
    term.gradient[columns[i]] = add_class(log_probs[i], q.logs[columns[i]]);

  // The student's distribution within the tail's class. It has none if 1 - Q is 0.
  std::vector<double> others = u;
  for (const std::size_t j : columns) others[j] = -infinity;
  const Distribution within(others, temperature);
  if ((tail == Tail::bucket || tail == Tail::zero) && (within.valid() || 1 - mass > mass_slack)) {
    const auto top = std::max_element(others.begin(), others.end()) - others.begin();
    const Value slope =
        add_class(std::log(tail == Tail::bucket ? std::max(1 - mass, problem.tail_floor) : 0),
                  within.valid() ? q.logs[top] - within.logs[top] : -infinity);
    for (std::size_t j = 0; j < u.size() && within.valid(); ++j) {
      if (!outside[j]) continue;
      term.gradient[j] = within[j] * slope;
      // So small a share of so small a tail may count as 0.
      if (q[j] < 1e-30 && within[j] < 1e-19)
        term.gradient[j].tolerance += std::abs(term.gradient[j].exact);
    }
  }
  if (!std::isfinite(slopes.exact)) return spoiled(term.value);
  for (std::size_t j = 0; j < u.size(); ++j) term.gradient[j] += -q[j] * slopes;
  return term;
}

/// The `count` columns with the largest `x`, in which NaN counts as -inf.
inline std::vector<std::size_t> likeliest(std::vector<double> x, std::size_t count) {
  for (double& each : x) each = std::isnan(each) ? -infinity : each;
  std::vector<std::size_t> columns(x.size());
  std::iota(columns.begin(), columns.end(), 0);
  const auto end = columns.begin() + static_cast<std::ptrdiff_t>(std::min(count, x.size()));
  std::partial_sort(columns.begin(), end, columns.end(), [&](std::size_t a, std::size_t b) {
    return x[a] != x[b] ? x[a] > x[b] : a < b;
  });
  return {columns.begin(), end};
}

inline Value mean_logit(const std::vector<double>& u, const Distribution& q) {
  Value mean{q.valid() ? 0 : not_a_number, loss_absolute};
  for (const double each : u)
    mean += 1 / static_cast<double>(u.size()) * Value{each, loss_relative * std::abs(each)};
  return mean;
}

inline Value log_sum_squares(const Distribution& q) {
  return loss(std::log(q.mean([&](std::size_t j) { return q[j]; })));
}

}  // namespace kloss::reference
