#include <algorithm>
#include <limits>

#include "kloss/reference.hpp"

namespace kloss::reference {
namespace {

struct Limits {
  int fraction_bits;
  int least_exponent;
  int most_exponent;
};

Limits limits_of(Format format) {
  if (format == Format::float16) return {10, -14, 15};
  return {format == Format::float32 ? 23 : 7, -126, 127};
}

}  // namespace

double unit_in_last_place(Format format, double value) {
  const Limits limits = limits_of(format);
  const int exponent = std::clamp(std::ilogb(value), limits.least_exponent, limits.most_exponent);
  return std::ldexp(1.0, exponent - limits.fraction_bits);
}

double round_to(Format format, double value) {
  if (!std::isfinite(value)) return value;
  const double unit = unit_in_last_place(format, value);
  const double rounded = std::nearbyint(value / unit) * unit;
  const bool overflows = std::abs(rounded) >= std::ldexp(2.0, limits_of(format).most_exponent);
  return overflows ? std::copysign(std::numeric_limits<double>::infinity(), value) : rounded;
}

bool matches(const Value& expected, double stored, Format format) {
  if (expected.may_be_nan && std::isnan(stored)) return true;
  if (std::isnan(expected.exact) || std::isnan(stored)) {
    return std::isnan(expected.exact) && std::isnan(stored);
  }
  if (std::isinf(expected.exact)) return stored == expected.exact;
  if (std::isinf(stored)) {
    return round_to(format, expected.exact + std::copysign(expected.tolerance, stored)) == stored;
  }
  if (expected.exact == 0 && expected.tolerance == 0) return stored == 0;
  const double error = std::abs(stored - expected.exact);
  return error <= std::max(1e-30, expected.tolerance + unit_in_last_place(format, expected.exact));
}

}  // namespace kloss::reference
