// Seeded random calls with hostile values in each input. KLOSS_HOSTILE_CALLS sets how many.
#include <cfloat>

#include "support/compare.hpp"
#include "support/random_problem.hpp"

namespace kloss::test {
namespace {

/// What hostile values leave undefined. Everything else must match the reference.
struct Excused {
  std::vector<std::size_t> rows{};  ///< their loss and gradient, and so any sum over rows
  bool values = false;              ///< also their terms' own values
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
    return {};
  }

  Excused layer(reference::Linear& linear, Type type) {
    const std::size_t row = random_.below(rows_);
    const double value = hostile(type);
    // Products of the largest numbers overflow or cancel in an order that the BLAS chooses.
    if (std::abs(value) == largest(type)) {
      linear.hidden(row, 0) = value;
      return {{row}, true};
    }
    auto& values = *random_.pick({&linear.hidden.values, &linear.weight.values, &linear.bias});
    if (!values.empty()) values[random_.below(values.size())] = value;
    return {};
  }

  /// A factor is multiplied in float32, where a huge one overflows before the result does.
  Excused per_row(std::vector<double>& factors) {
    const std::size_t row = random_.below(rows_);
    factors.resize(rows_, 1);
    factors[row] = hostile();
    // A subnormal one may count as 0, which removes the NaN of an infinite reverse KL.
    const bool reverse =
        problem_.divergence == reference::Divergence::reverse_kl || problem_.beta == 1;
    return std::abs(factors[row]) < 1 && !reverse ? Excused{} : Excused{{row}};
  }

  Excused whole_batch() {
    if (!problem_.class_weights.empty()) {
      problem_.class_weights[random_.below(problem_.class_weights.size())] = hostile();
    } else if (problem_.reduction != reference::Reduction::none && layout_.scalars_in_memory &&
               random_.chance(0.5)) {
      problem_.divisor = hostile();
    } else {
      problem_.upstream = {hostile()};
    }
    Excused all{std::vector<std::size_t>(rows_), !problem_.class_weights.empty()};
    for (std::size_t row = 0; row < rows_; ++row) all.rows[row] = row;
    return all;
  }

  Random& random_;
  Problem& problem_;
  const Layout& layout_;
  std::size_t rows_;
};

/// Makes the excused results agree.
void excuse(const Excused& excused, std::size_t rows, reference::Result& expected,
            Observed& observed) {
  const auto clear = [](auto& values, std::vector<double>& actual, std::size_t row,
                        std::size_t of) {
    const std::size_t width = actual.size() / of;
    for (std::size_t i = row * width; i < (row + 1) * width; ++i) {
      values[i] = {0, 1};
      actual[i] = 0;
    }
  };
  for (const std::size_t row : excused.rows) {
    reference::Value* const loss = &expected.loss;
    clear(loss, observed.loss, 0, observed.loss.size() == 1 ? 1 : rows + 1);
    clear(expected.row_loss, observed.loss, row, rows);
    clear(expected.gradient.values, observed.gradient, row, rows);
    clear(expected.hidden_gradient.values, observed.hidden_gradient, row, rows);
    clear(expected.weight_gradient.values, observed.weight_gradient, 0, 1);
    clear(expected.bias_gradient, observed.bias_gradient, 0, 1);
    for (int term = 0; term < reference::term_count; ++term) {
      reference::Value* const reduced = &expected.reduced[term];
      clear(reduced, observed.reduced[term], 0, 1);
      if (excused.values) clear(expected.rows[term], observed.rows[term], row, rows);
    }
    if (excused.values && !observed.argmax.empty()) observed.argmax[row] = expected.argmax[row];
  }
}

void expect_hostile_case(int seed) {
  Random random(seed);
  const std::size_t rows = 2 + random.below(3);
  const std::size_t width = 1 + random.below(seed % 16 == 0 ? 40000 : seed % 4 == 0 ? 1500 : 40);
  const bool linear = seed % 5 == 0;
  Problem problem =
      linear ? random.linear_problem(rows, width) : random.problem(rows, width, seed % 3 != 0);
  Layout layout = linear ? random.linear_layout() : random.layout();
  if (linear) layout.budget = random.pick({0.3, 1.0});
  Excused excused = Spoiler(random, problem, layout).spoil();
  problem = rounded(problem, layout);
  reference::Result expected = reference::evaluate(problem);
  // The z-loss's gradient is 2 L q. Where 2 L overflows, so does all of the row's.
  if (problem.weights[reference::z_loss] != 0 || !problem.row_upstream[reference::z_loss].empty()) {
    for (std::size_t row = 0; row < rows; ++row) {
      if (std::abs(expected.rows[reference::log_sum_exp][row].exact) > 1e37)
        excused.rows.push_back(row);
    }
  }
  for (const Place& place : places()) {
    SCOPED_TRACE(testing::Message() << "seed " << seed << "; " << place.name << "; " << rows
                                    << " x " << width << "; " << layout);
    Observed observed = run(place, problem, layout);
    excuse(excused, rows, expected, observed);
    expect_results(problem, expected, observed, layout);
  }
}

TEST(HostileValues, SpoilNoMoreThanTheyMust) {
  const char* const asked = std::getenv("KLOSS_HOSTILE_CALLS");
  const int calls = asked == nullptr ? 1500 : std::atoi(asked);
  for (int seed = 0; seed < calls && !HasFailure(); ++seed) expect_hostile_case(seed);
}

}  // namespace
}  // namespace kloss::test
