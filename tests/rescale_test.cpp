#include "support/compare.hpp"
#include "support/random_problem.hpp"
#include "support/refusals.hpp"

namespace kloss::test {
namespace {

TEST(Rescale, RoundsEachProductOnce) {
  for (int seed = 0; seed < 24; ++seed) {
    Random random(seed);
    const Layout layout = random.layout();
    const std::size_t columns = random.pick({1, 7, 64, 4099, 9000});
    const Problem problem = rounded({random.matrix(3, columns)}, layout);
    std::vector<double> expected;
    for (const double x : problem.logits.values) {
      expected.push_back(reference::round_to(format_of(layout.type), -1.5 * x));
    }
    for (const Place& place : places()) {
      Context context = make_context(place);
      const GuardedArray values(place.memory, layout.type, {3, columns}, problem.logits.values,
                                layout.logits);
      const GuardedArray factor(place.memory, Type::float32, {}, {-1.5});
      rescale(context, values.array(), seed % 2 == 0 ? Factor(factor.array()) : Factor(-1.5));
      EXPECT_TRUE(values.read() == expected) << place.name << ", seed " << seed;
    }
  }
}

// A trainer that divides by its count of labels gives such a factor for a batch without any.
TEST(Rescale, LeavesZerosWhateverTheFactor) {
  std::vector<double> given(19);
  given[3] = given[17] = 2;
  for (const Place& place : places()) {
    for (const double value : {inf, nan}) {
      Context context = make_context(place);
      const GuardedArray values(place.memory, Type::bfloat16, {given.size()}, given);
      const GuardedArray factor(place.memory, Type::float32, {}, {value});
      rescale(context, values.array(), factor.array());
      const std::vector<double> found = values.read();
      for (std::size_t i = 0; i < given.size(); ++i)
        EXPECT_TRUE(given[i] == 0 ? found[i] == 0 : !std::isfinite(found[i])) << place.name << i;
    }
  }
}

TEST(Rescale, TakesAFactorForEachRow) {
  for (const Place& place : places()) {
    Context context = make_context(place);
    const GuardedArray values(place.memory, Type::bfloat16, {3, 2}, {1, 2, 3, 4, 0, 0});
    const GuardedArray factors(place.memory, Type::float32, {3}, {1, -2, nan});
    rescale(context, values.array(), factors.array());
    EXPECT_EQ(values.read(), (std::vector<double>{1, 2, -6, -8, 0, 0}));
    const GuardedArray too_few(place.memory, Type::float32, {2}, {1, 1});
    expect_refusal("factor has 2 elements; it must have 3",
                   [&] { rescale(context, values.array(), too_few.array()); });
  }
}

TEST(Rescale, ByOneTouchesNothing) {
  for (const Place& place : places()) {
    Context context = make_context(place);
    const GuardedArray one(place.memory, Type::float32, {}, {1});
    const GuardedArray values(place.memory, Type::float32, {4});
    // Far more than the allocation holds: any access would be a fault.
    Output vast = values.array();
    vast.data = static_cast<char*>(vast.data) + (std::int64_t{1} << 46);
    vast.extent[0] = 1 << 30;
    rescale(context, vast, one.array());
    EXPECT_NO_THROW(context.check());
    EXPECT_TRUE(values.untouched());
  }
}

TEST(Rescale, RefusesAFactorThatIsMissingOrNoFloat) {
  Context context = make_context(places()[0]);
  const GuardedArray values(Memory::host, Type::float32, {2, 2});
  expect_refusal("kloss::rescale: factor is missing",
                 [&] { rescale(context, values.array(), {}); });
  expect_refusal("factor is 1e+39", [&] { rescale(context, values.array(), 1e39); });
}

}  // namespace
}  // namespace kloss::test
