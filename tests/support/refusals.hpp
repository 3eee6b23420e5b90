#pragma once

#include <gtest/gtest.h>

#include <stdexcept>
#include <string>

namespace kloss::test {

/// Expects `action` to throw std::invalid_argument with `text` in its message, and returns that.
template <class Action>
std::string expect_refusal(const std::string& text, Action action) {
  try {
    action();
    ADD_FAILURE() << "nothing was thrown; expected: " << text;
  } catch (const std::invalid_argument& error) {
    EXPECT_NE(std::string(error.what()).find(text), std::string::npos)
        << "got: " << error.what() << "\nexpected: " << text;
    return error.what();
  }
  return {};
}

}  // namespace kloss::test
