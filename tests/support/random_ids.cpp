// The chosen columns of a random problem.
#include <numeric>

#include "support/random_problem.hpp"

namespace kloss::test {

/// Often the row's likeliest, so that little probability is left outside.
std::vector<std::int64_t> Random::distinct_ids(const Problem& problem, std::size_t row,
                                               std::size_t vocab_size, std::size_t count) {
  std::vector<std::int64_t> ids(vocab_size);
  std::iota(ids.begin(), ids.end(), 0);
  const bool likeliest = !problem.linear && chance(0.4);
  // Real vocabularies have their common tokens first.
  const std::size_t reach = chance(0.3) ? std::min(vocab_size, 2 * count) : vocab_size;
  const auto first = static_cast<std::ptrdiff_t>(std::min(count, vocab_size));
  if (likeliest) {
    const auto logit = [&](std::int64_t j) { return std::fmax(problem.logits(row, j), -inf); };
    std::partial_sort(ids.begin(), ids.begin() + first, ids.end(), [&](auto a, auto b) {
      return logit(a) != logit(b) ? logit(a) > logit(b) : a < b;
    });
  } else {
    for (std::ptrdiff_t i = 0; i < first; ++i) std::swap(ids[i], ids[i + below(reach - i)]);
  }
  ids.resize(count, -1);
  const std::int64_t label = problem.labels ? problem.labels->at(row) : -1;
  if (label >= 0 && std::find(ids.begin(), ids.end(), label) == ids.end() && chance(0.5))
    ids[below(count)] = label;
  const double padding = pick({0.0, 0.0, 0.0, 0.3, 0.3, 1.0});
  for (std::int64_t& id : ids) id = chance(padding) ? -1 : id;
  return ids;
}

void Random::add_top_k_teacher(Problem& problem) {
  using reference::Tail;
  problem.tail = pick({Tail::bucket, Tail::bucket, Tail::drop, Tail::zero, Tail::renormalize});
  do {
    choose_divergence(problem);
  } while (problem.tail == Tail::zero &&
           (problem.divergence == reference::Divergence::reverse_kl ||
            (problem.divergence == reference::Divergence::jsd && problem.beta == 1)));
  problem.tail_floor = pick({1e-8, 1e-8, 1e-3, 0.0});
  if (chance(0.2)) {
    const bool both = problem.tail >= Tail::zero && chance(0.5);
    problem.distillation_temperature = pick({0.5, 2.0});
    if (!both) problem.teacher_transform.temperature = 1 / problem.distillation_temperature;
  }
  Matrix& values = problem.teacher_log_probs = matrix(problem.ids.rows, problem.ids.columns);
  const double zeros = pick({0.0, 0.0, 0.0, 0.2});
  for (std::size_t row = 0; row < values.rows; ++row) {
    double sum = 0;
    for (std::size_t i = 0; i < values.columns; ++i)
      sum += problem.ids(row, i) < 0 ? 0 : std::exp(values(row, i));
    const double shift = std::log(pick({0.2, 0.9, 0.999, 1.0}) / sum);
    for (std::size_t i = 0; i < values.columns; ++i) {
      double& value = values(row, i);
      value = problem.ids(row, i) < 0 ? pick({nan, -1000.0}) : chance(zeros) ? -inf : value + shift;
    }
  }
  if (chance(0.2)) problem.row_upstream[reference::divergence] = vector(values.rows, -2, 2);
}

void Random::add_chosen(Problem& problem, Layout& layout) {
  layout.moments = chance(0.25);
  const std::size_t rows = rows_of(problem);
  const std::size_t vocab_size = problem.vocab_size.value_or(width_of(problem));
  const auto any_count = [&]() -> std::size_t {
    return rows <= 8 && chance(0.15) ? pick({257, 700, most_ids}) : pick({1, 2, 5, 8, 33, 64});
  };
  if (chance(0.5)) problem.top_count = any_count();
  if (problem.has(reference::divergence)) return;

  const bool teaches = chance(0.65);
  problem.ids = {rows, any_count()};
  for (std::size_t row = 0; row < rows; ++row) {
    const auto ids = distinct_ids(problem, row, vocab_size, problem.ids.columns);
    const bool masked = !problem.mask.empty() && !problem.mask[row];
    for (std::size_t i = 0; i < ids.size(); ++i)
      problem.ids(row, i) = masked ? -7 : teaches || chance(0.7) ? ids[i] : ids[below(ids.size())];
  }
  if (teaches) add_top_k_teacher(problem);
  const bool softened = problem.distillation_temperature != 1;
  if (softened && layout.kept) layout.kept = Type::float32;
  if (!chance(teaches ? 0.15 : 0.9)) return;
  Matrix& upstream = problem.log_probs_upstream = matrix(rows, problem.ids.columns, 1);
  // Whole numbers often sum to exactly 0, as the upstream of a log-ratio does.
  const bool whole = chance(0.3);
  for (std::size_t i = 0; i < upstream.values.size(); ++i) {
    double& value = upstream.values[i];
    value = problem.ids.values[i] < 0 ? nan : whole ? std::round(value) : value;
  }
}

void Random::add_among(Problem& problem, Layout& layout) {
  layout.moments = chance(0.25);
  layout.kept.reset();
  const std::size_t rows = rows_of(problem);
  const std::size_t vocab_size = problem.vocab_size.value_or(width_of(problem));
  if (!problem.labels) problem.labels = labels(rows, vocab_size);
  const bool many = rows <= 4 && chance(0.4);
  problem.among = {rows, static_cast<std::size_t>(many ? pick({257, 1500, most_among})
                                                       : pick({1, 2, 5, 8, 33, 64}))};
  for (std::size_t row = 0; row < rows; ++row) {
    const auto ids = distinct_ids(problem, row, vocab_size, problem.among.columns);
    const bool masked = !problem.mask.empty() && !problem.mask[row];
    for (std::size_t i = 0; i < ids.size(); ++i)
      problem.among(row, i) = masked ? -7 : chance(0.8) ? ids[i] : ids[below(ids.size())];
  }
}

}  // namespace kloss::test
