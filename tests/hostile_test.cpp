// Seeded random calls with hostile values in each input. KLOSS_HOSTILE_CALLS sets how many, and
// KLOSS_HOSTILE_SEED the first.
#include <cfloat>
#include <numeric>

#include "support/compare.hpp"
#include "support/random_problem.hpp"
#include "support/refusals.hpp"

namespace kloss::test {
namespace {

/// Where a result may differ from the reference. Everything else must match it.
struct Excused {
  /// Factors of these rows may overflow in float32. Their loss and gradient, and sums over them,
  /// are then infinite or NaN in some way, but never a wrong number.
  std::vector<std::size_t> overflowing{};
  /// The BLAS decides this row's logits, and so its values, its gradient and any sum over it.
  std::optional<std::size_t> undefined{};
  bool values = false;       ///< the terms' own values may overflow too
  double factor = 1;         ///< the hostile one
  bool magnifies_q = false;  ///< in the values too, and not only in the gradient
  /// Logits that differ by less than a float can tell may be equal, and so in another order.
  bool ranking = false;
};

class Spoiler {
 public:
  Spoiler(Random& random, Problem& problem, const Layout& layout)
      : random_(random), problem_(problem), layout_(layout), rows_(rows_of(problem)) {}

  Excused spoil() {
    const Type teacher_type = layout_.teacher_type.value_or(layout_.type);
    switch (random_.below(8)) {
      case 0: return per_row(problem_.row_weights);
      case 1: return per_row(problem_.row_upstream[reference::entropy]);
      case 2: return whole_batch();
      case 3:
      case 4:
        if (problem_.teacher_log_probs.columns > 0)
          return logits(problem_.teacher_log_probs, layout_.teacher_type.value_or(Type::float32));
        if (problem_.log_probs_upstream.columns > 0) return per_id(problem_.log_probs_upstream);
        if (problem_.teacher_linear) return layer(*problem_.teacher_linear, teacher_type);
        if (problem_.has(reference::divergence)) return logits(problem_.teacher, teacher_type);
        [[fallthrough]];
      default:
        return problem_.linear ? layer(*problem_.linear, layout_.type)
                               : logits(problem_.logits, layout_.type);
    }
  }

 private:
  static double largest(Type type) {
    return type == Type::float16 ? 65504 : type == Type::bfloat16 ? 0x1.fep127 : FLT_MAX;
  }

  double hostile(Type type = Type::float32) {
    const double subnormal = type == Type::float16 ? 0x1p-24 : 0x1p-130;
    return random_.pick({nan, inf, largest(type), subnormal, 0.0}) * random_.pick({1, -1});
  }

  /// Any logit has a defined result.
  Excused logits(Matrix& values, Type type) {
    const bool probabilities = &values == &problem_.teacher && problem_.teacher_is_probabilities;
    const double value = hostile(type);
    const std::size_t row = random_.below(rows_);
    for (auto count = random_.pick<std::size_t>({1, 2, values.columns}); count > 0; --count) {
      const double each = random_.chance(0.7) ? value : hostile(type);
      values(row, random_.below(values.columns)) =
          probabilities && each > -1e-3 ? std::abs(each) : each;
    }
    // A reverse KL's log-ratios are factors of q.
    const bool reverse = problem_.divergence == reference::Divergence::reverse_kl ||
                         (problem_.divergence == reference::Divergence::jsd && problem_.beta == 1);
    if (!reverse || probabilities || &values == &problem_.logits) return {};
    for (std::size_t j = 0; j < values.columns; ++j) {
      const bool counts = &values == &problem_.teacher
                              ? j < problem_.vocab_size.value_or(width_of(problem_))
                              : problem_.ids(row, j) >= 0;
      if (const double size = std::abs(values(row, j)); counts && size > 1e38 && size < inf)
        return {.overflowing = {row}, .factor = size, .magnifies_q = true};
    }
    return {};
  }

  Excused layer(reference::Linear& linear, Type type) {
    const std::size_t row = random_.below(rows_);
    const double value = hostile(type);
    // Products of the largest numbers overflow or cancel in an order that the BLAS chooses.
    // So it does with a subnormal float16, whether a logit is on or beside a tie of its rounding.
    const bool inexact = std::abs(value) == 0x1p-24;
    if (std::abs(value) == largest(type) || (inexact && linear.round_logits)) {
      linear.hidden(row, 0) = value;
      return {.undefined = row};
    }
    auto& values = *random_.pick({&linear.hidden.values, &linear.weight.values, &linear.bias});
    if (!values.empty()) values[random_.below(values.size())] = value;
    return {.ranking = inexact};
  }

  /// A factor is multiplied in float32, where a huge one overflows before the result does.
  Excused per_row(std::vector<double>& factors) {
    const std::size_t row = random_.below(rows_);
    factors.resize(rows_, 1);
    factors[row] = hostile();
    return factors[row] == 0 ? Excused{} : Excused{.overflowing = {row}, .factor = factors[row]};
  }

  Excused per_id(Matrix& factors) {
    const std::size_t row = random_.below(rows_);
    const double value = factors(row, random_.below(factors.columns)) = hostile();
    return value == 0 ? Excused{} : Excused{.overflowing = {row}, .factor = value};
  }

  Excused whole_batch() {
    double value = hostile();
    // Class weights beyond this range may be refused.
    if (!problem_.class_weights.empty() && std::isnormal(value))
      value = std::copysign(std::clamp(std::abs(value), 0x1p-48, 0x1p48), value);
    Excused all{.overflowing = std::vector<std::size_t>(value == 0 ? 0 : rows_), .factor = value};
    std::iota(all.overflowing.begin(), all.overflowing.end(), 0);
    if (!problem_.class_weights.empty()) {
      problem_.class_weights[random_.below(problem_.class_weights.size())] = value;
      all.values = true;
    } else if (problem_.reduction != reference::Reduction::none && layout_.scalars_in_memory &&
               random_.chance(0.5)) {
      problem_.divisor = value;
      all.factor = 1 / value;
    } else {
      problem_.upstream = {value};
    }
    return all;
  }

  Random& random_;
  Problem& problem_;
  const Layout& layout_;
  std::size_t rows_;
};

/// Calls `use(expected, observed, is_gradient)` with each element that `row` has a share in.
template <class Use>
void for_each_result_of(std::size_t row, std::size_t rows, bool values, reference::Result& expected,
                        Observed& observed, Use use) {
  const auto part = [&](reference::Value* wanted, std::vector<double>& actual, bool per_row,
                        bool is_gradient = false) {
    const std::size_t width = actual.size() / (per_row ? rows : 1);
    for (std::size_t i = 0; i < width; ++i) {
      const std::size_t index = per_row ? row * width + i : i;
      use(wanted[index], actual[index], is_gradient);
    }
  };
  const bool reduced = observed.loss.size() == 1;
  part(reduced ? &expected.loss : expected.row_loss.data(), observed.loss, !reduced);
  part(expected.gradient.values.data(), observed.gradient, true, true);
  part(expected.hidden_gradient.values.data(), observed.hidden_gradient, true, true);
  part(expected.weight_gradient.values.data(), observed.weight_gradient, false, true);
  part(expected.bias_gradient.data(), observed.bias_gradient, false, true);
  for (int term = 0; term < reference::term_count; ++term) {
    part(&expected.reduced[term], observed.reduced[term], false);
    if (values) part(expected.rows[term].data(), observed.rows[term], true);
  }
  if (!values) return;
  part(expected.log_probs.values.data(), observed.log_probs, true);
  part(expected.mean_logit.data(), observed.mean_logit, true);
  part(expected.log_sum_squares.data(), observed.log_sum_squares, true);
  part(expected.top_log_probs.values.data(), observed.top_log_probs, true);
}

/// Takes what is excused out of the comparison.
void excuse(const Excused& excused, std::size_t rows, reference::Result& expected,
            Observed& observed) {
  const auto leave_out = [](reference::Value& wanted, double& actual,
                            bool /*is_gradient*/ = false) {
    wanted = {0, inf};
    actual = 0;
  };
  const auto allow = [&](reference::Value& wanted, double& actual, bool is_gradient) {
    const double factor = std::abs(excused.factor);
    // A subnormal factor may count as 0, which removes the NaN of an infinite reverse KL.
    const bool vanishes = is_gradient && factor < FLT_MIN && std::isnan(wanted.exact);
    if (!std::isfinite(actual) || vanishes) return leave_out(wanted, actual);
    // A huge one magnifies the 1e-30 below which a gradient's element, or a q, may be 0.
    if ((is_gradient || excused.magnifies_q) && factor < inf) wanted.tolerance += 1e-30 * factor;
  };
  for (const std::size_t row : excused.overflowing) {
    for_each_result_of(row, rows, excused.values || excused.magnifies_q, expected, observed, allow);
  }
  if (excused.undefined)
    for_each_result_of(*excused.undefined, rows, true, expected, observed, leave_out);
  for (std::size_t row = 0; row < rows; ++row) {
    if (!excused.ranking && excused.undefined != row) continue;
    if (!observed.argmax.empty()) observed.argmax[row] = expected.argmax[row];
    const std::size_t count = observed.top_ids.size() / rows;
    for (std::size_t i = row * count; i < (row + 1) * count; ++i)
      observed.top_ids[i] = static_cast<double>(expected.top_ids.values[i]);
  }
}

/// A huge class weight magnifies the 2e-6 by which a log-probability may be off, as each other
/// weight does in the reference's own bounds.
void weigh_absolute_error(const Problem& problem, reference::Result& expected) {
  const std::vector<double>& weights = problem.class_weights;
  const double mean =
      std::reduce(weights.begin(), weights.end()) / static_cast<double>(weights.size());
  double most = 1;
  for (std::size_t row = 0; row < expected.row_loss.size(); ++row) {
    double& bound = expected.rows[reference::cross_entropy][row].tolerance;
    if (!(bound > 0)) continue;
    const double weight = std::lerp(weights[(*problem.labels)[row]], mean, problem.label_smoothing);
    const double ratio = 1 + 2e-6 * std::abs(weight) / bound;
    bound *= ratio;
    expected.row_loss[row].tolerance *= ratio;
    most = std::max(most, ratio);
  }
  expected.reduced[reference::cross_entropy].tolerance *= most;
  expected.loss.tolerance *= most;
}

enum class Columns { all, chosen, among };

void expect_hostile_case(int seed, Columns columns) {
  const bool chosen = columns == Columns::chosen;
  const bool among = columns == Columns::among;
  Random random(seed);
  const std::size_t rows = 2 + random.below(3);
  const std::size_t width = 1 + random.below(seed % 16 == 0 ? 40000 : seed % 4 == 0 ? 1500 : 40);
  const bool linear = !among && seed % 5 == 0;
  const bool produced = seed % (among ? 2 : 10) == 1;
  Problem problem =
      produced ? random.exponentials_problem(rows, width)
      : linear ? random.linear_problem(rows, width)
               : random.problem(rows, width, chosen ? seed % 17 == 0 : !among && seed % 3 != 0);
  Layout layout = produced ? random.exponentials_layout()
                  : linear ? random.linear_layout()
                           : random.layout();
  const bool distances = columns == Columns::all && seed % 10 == 7;
  if (distances) std::tie(problem, layout) = random.distances_case(rows, width);
  const std::vector<Place>& where =
      (produced && (!among || seed % 4 == 1)) || distances ? producer_places() : places();
  if (linear || produced) layout.budget = random.pick({0.3, 1.0});
  if (chosen) random.add_chosen(problem, layout);
  if (among) random.add_among(problem, layout);
  Excused excused = Spoiler(random, problem, layout).spoil();
  problem = rounded(problem, layout);
  reference::Result expected;
  try {
    expected = reference::evaluate(problem);
  } catch (const std::out_of_range&) {
    for (const Place& place : where)
      expect_refusal("probabilities that sum to", [&] { run(place, problem, layout); });
    return;
  }
  if (excused.values && std::abs(excused.factor) > 1e4 && std::isfinite(excused.factor))
    weigh_absolute_error(problem, expected);
  // The z-loss's gradient is 2 L q. Where 2 L overflows, so does all of the row's.
  if (problem.weights[reference::z_loss] != 0 || !problem.row_upstream[reference::z_loss].empty()) {
    for (std::size_t row = 0; row < rows; ++row) {
      if (std::abs(expected.rows[reference::log_sum_exp][row].exact) > 1e37)
        excused.overflowing.push_back(row);
    }
  }
  for (const Place& place : where) {
    SCOPED_TRACE(testing::Message() << "seed " << seed << "; " << place.name << "; " << rows
                                    << " x " << width << "; " << layout);
    Observed observed = run(place, problem, layout);
    reference::Result wanted = expected;
    excuse(excused, rows, wanted, observed);
    expect_results(problem, wanted, observed, layout);
  }
}

void expect_hostile_cases(Columns columns) {
  const auto setting = [](const char* name, int usual) {
    const char* const asked = std::getenv(name);
    return asked == nullptr ? usual : std::atoi(asked);
  };
  const int first = setting("KLOSS_HOSTILE_SEED", 0);
  const int end = first + setting("KLOSS_HOSTILE_CALLS", 1500);
  for (int seed = first; seed < end && !testing::Test::HasFailure(); ++seed)
    expect_hostile_case(seed, columns);
}

TEST(HostileValues, SpoilNoMoreThanTheyMust) { expect_hostile_cases(Columns::all); }
TEST(HostileValues, SpoilNoMoreOfChosenColumns) { expect_hostile_cases(Columns::chosen); }
TEST(HostileValues, SpoilNoMoreAmongCandidates) { expect_hostile_cases(Columns::among); }

TEST(HostileValues, MayMultiplyAnInfiniteWeightByZero) {
  expect_hostile_case(228340, Columns::chosen);  // an element that float16 rounds to 0
  expect_hostile_case(241027, Columns::among);   // a row whose label has all the probability
}

TEST(HostileValues, KeepASubnormalLabelsTieForTheArgmax) {
  expect_hostile_case(400094, Columns::chosen);
}

TEST(HostileValues, MayWeighALossThatIsBelowTheFloats) {
  expect_hostile_case(290091, Columns::chosen);
}

}  // namespace
}  // namespace kloss::test
