// Mistakes in what the arrays hold. The host throws at once, and a device in a later call.
#include "support/compare.hpp"
#include "support/refusals.hpp"

namespace kloss::test {
namespace {

using Labels = std::vector<std::int64_t>;

/// `stored` gives NaN on a device, and the next call throws in place of running, once.
void expect_data_error(const std::string& text, const Place& place, const StoredProblem& stored) {
  SCOPED_TRACE(place.name);
  Context context = make_context(place);
  const StoredProblem next(place.memory, {Matrix(1, 2), Labels{0}});
  if (place.memory == Memory::host) {
    expect_refusal(text, [&] { stored.call(context); });
    EXPECT_TRUE(stored.outputs_untouched());
  } else {
    stored.call(context);
    EXPECT_TRUE(std::isnan(stored.observe().loss.at(0)));
    expect_refusal("in an earlier call on the device, " + text, [&] { next.call(context); });
    EXPECT_TRUE(next.outputs_untouched());
  }
  next.call(context);
  context.check();
  EXPECT_NEAR(next.observe().loss.at(0), std::log(2), 1e-6);
}

TEST(DataError, InALabelNeedsNoCheckToBeThrown) {
  for (const Place& place : places()) {
    expect_data_error("targets.labels holds 4 in row 1", place,
                      StoredProblem(place.memory, {Matrix(2, 4), Labels{0, 4}}));
  }
}

TEST(DataError, InTheLargestClassWeightThatIsSummed) {
  for (const Place& place : places()) {
    for (const auto& [weights, smoothing, text] :
         {std::tuple{std::vector{1e15, 1.0, 1.0}, 0.0, "1e+15"},
          {{1e-15, 1e-20, 1.0}, 0.0, "1e-15"},
          {{1.0, 1.0, -1e30}, 0.5, "1e+30"}}) {
      const Problem problem{.logits = Matrix(2, 3),
                            .labels = Labels{0, 1},
                            .class_weights = weights,
                            .label_smoothing = smoothing};
      expect_data_error(
          std::string("the largest of targets.class_weights that the loss uses is ") + text, place,
          StoredProblem(place.memory, problem));
    }
  }
}

TEST(DataError, InAMaskIsFoundEvenWhereTheLabelIsIgnored) {
  for (const Place& place : places()) {
    for (const auto& [type, value, text] : {std::tuple{Type::int64, -100.0, "-100"},
                                            {Type::int32, -1.0, "-1"},
                                            {Type::float32, 0.5, "0.5"},
                                            {Type::float32, nan, "nan"}}) {
      StoredProblem stored(place.memory, {Matrix(3, 4), Labels{0, 1, -100}});
      const GuardedArray mask(place.memory, type, {3}, {0, 7, value});
      stored.targets.mask = mask.array();
      expect_data_error(std::string("targets.mask holds ") + text + " in row 2", place, stored);
    }
  }
}

TEST(DataError, InATopKOfRawLogitsIsFoundUnlessItsTailNormalises) {
  Problem problem{.logits = Matrix(3, 4),
                  .mask = {false, true, true},
                  .divergence = reference::Divergence::forward_kl,
                  .ids = {{0, 1}, {0, 1}, {2, 3}},
                  .teacher_log_probs = {{9, 9}, {std::log(0.52), std::log(0.52)}, {0, 0}}};
  for (const auto tail : {reference::Tail::bucket, reference::Tail::drop}) {
    problem.tail = tail;
    EXPECT_THROW(reference::evaluate(problem), std::out_of_range);
    for (const Place& place : places()) {
      expect_data_error("targets.teacher_log_probs holds probabilities that sum to 2 in row 2",
                        place, StoredProblem(place.memory, problem));
    }
  }
  problem.tail = reference::Tail::renormalize;
  expect_matches_reference(problem, main_layouts());
}

}  // namespace
}  // namespace kloss::test
