#include "chosen_columns.hpp"

#include <algorithm>
#include <cmath>
#include <random>

#include "expectation.hpp"

namespace kloss::perf {
namespace {

/// A tokenizer has its common tokens first, so their logarithms are drawn evenly. So are
/// the logarithms of ragged lists' lengths, as a sampler's top-p leaves mostly few ids.
std::vector<double> likely_ids(const Case& shape) {
  std::mt19937_64 engine(1);
  std::uniform_real_distribution<double> share;
  std::vector<double> ids(shape.rows * shape.top, -1);
  for (auto row = ids.begin(); row != ids.end(); row += shape.top) {
    const auto most = static_cast<double>(shape.top);
    const auto end =
        row + (shape.ids == "ragged" ? std::llround(std::pow(most, share(engine))) : shape.top);
    const auto room = static_cast<double>(shape.vocab - shape.top + 1);
    std::generate(row, end, [&] {
      const double drawn = share(engine);
      return std::floor(shape.ids == "uniform" ? room * drawn : std::pow(room, drawn) - 1);
    });
    std::sort(row, end);
    for (auto id = row; id != end; ++id) *id += static_cast<double>(id - row);
    std::shuffle(row, end, engine);
  }
  return ids;
}

/// 1/2, 1/6, 1/12 and so on, which leave 1 / (K + 1) to the tail.
std::vector<double> falling_log_probs(const Case& shape) {
  std::vector<double> values(shape.rows * shape.top);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto place = static_cast<double>(i % shape.top + 1);
    values[i] = -std::log(place * (place + 1));
  }
  return values;
}

}  // namespace

ChosenColumns::ChosenColumns(const Machine& machine, const Case& shape)
    : machine_(machine),
      case_(shape),
      ids_(machine.allocate(Type::int64, {shape.rows, shape.top})),
      log_probs_(machine.allocate(Type::float32, {shape.rows, shape.top})) {
  if (shape.loss == "top_k") return;
  if (shape.top > shape.vocab) throw std::invalid_argument("--top is more than --vocab");
  machine.write(ids_.array, likely_ids(shape));
  if (shape.loss == "ce_among") return;
  machine.write(log_probs_.array, falling_log_probs(shape));
  if (shape.objective().divergence != Divergence::none) return;
  upstream_ = machine.allocate(Type::float32, {shape.rows, shape.top});
  machine.randomise(upstream_, 1, 1 / static_cast<float>(shape.rows));
}

void ChosenColumns::add_to(Targets& targets, Outputs& outputs, Upstream& upstream) const {
  if (case_.loss == "top_k") {
    outputs.top_ids = ids_.array;
    outputs.top_log_probs = log_probs_.array;
    return;
  }
  if (case_.loss == "ce_among") {
    targets.among = ids_.array;
    return;
  }
  targets.ids = ids_.array;
  if (upstream_.array) {
    outputs.log_probs = log_probs_.array;
    upstream = {.loss = 1.0, .log_probs = upstream_.array};
  } else {
    targets.teacher_log_probs = log_probs_.array;
  }
}

reference::Matrix ChosenColumns::read(const Buffer& buffer,
                                      const std::vector<std::int64_t>& rows) const {
  reference::Matrix result(0, case_.top);
  for (const std::int64_t row : rows) {
    const std::vector<double> values = machine_.read(buffer.part(row, 1, 0, case_.top));
    result.values.insert(result.values.end(), values.begin(), values.end());
    ++result.rows;
  }
  return result;
}

void ChosenColumns::describe(const std::vector<std::int64_t>& rows,
                             reference::Problem& problem) const {
  if (case_.loss == "top_k") {
    problem.top_count = case_.top;
    return;
  }
  const reference::Matrix ids = read(ids_, rows);
  problem.ids = {ids.rows, ids.columns};
  std::copy(ids.values.begin(), ids.values.end(), problem.ids.values.begin());
  if (case_.loss == "ce_among") {
    std::swap(problem.among, problem.ids);
  } else if (upstream_.array) {
    problem.upstream = {1};
    problem.log_probs_upstream = read(upstream_, rows);
  } else {
    problem.teacher_log_probs = read(log_probs_, rows);
  }
}

void ChosenColumns::check(const std::vector<std::int64_t>& rows,
                          const reference::Result& expected) const {
  const std::vector<double> log_probs = read(log_probs_, rows).values;
  if (upstream_.array) expect("a log-probability", expected.log_probs.values.data(), log_probs);
  if (case_.loss != "top_k") return;
  expect("a top log-probability", expected.top_log_probs.values.data(), log_probs);
  if (!std::ranges::equal(read(ids_, rows).values, expected.top_ids.values,
                          [](double a, std::int64_t b) { return a == static_cast<double>(b); })) {
    throw std::runtime_error("the top ids differ from the reference's");
  }
}

}  // namespace kloss::perf
