#include <gtest/gtest.h>

#include <bit>

#include "kloss/half.hpp"
#include "kloss/reference.hpp"

namespace kloss::test {
namespace {

/// Every value, and the floats at and around the midpoint to the next.
template <class T>
void expect_exact_conversions(reference::Format format) {
  for (std::uint32_t bits = 0; bits <= 0xffff; ++bits) {
    const auto value = static_cast<float>(std::bit_cast<T>(static_cast<std::uint16_t>(bits)));
    if (std::isnan(value)) {
      ASSERT_TRUE(std::isnan(static_cast<float>(T(value)))) << bits;
      continue;
    }
    ASSERT_EQ(T(value).bits, bits);
    const double half_step = std::copysign(reference::unit_in_last_place(format, value) / 2, value);
    const auto tie = static_cast<float>(value + half_step);
    for (const float x : {value, tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)}) {
      ASSERT_EQ(static_cast<float>(T(x)), reference::round_to(format, x)) << x;
    }
  }
}

TEST(Half, Bfloat16RoundsToNearestEven) {
  expect_exact_conversions<bfloat16>(reference::Format::bfloat16);
  EXPECT_EQ(bfloat16(1.0F).bits, 0x3f80);
}

TEST(Half, Float16RoundsToNearestEven) {
  expect_exact_conversions<float16>(reference::Format::float16);
  EXPECT_EQ(float16(1.0F).bits, 0x3c00);
}

}  // namespace
}  // namespace kloss::test
