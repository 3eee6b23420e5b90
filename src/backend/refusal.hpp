// The exception for a caller's mistake.
#pragma once

#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

namespace kloss::detail {

/// A message is written with each C++ name between backticks, such as "`targets.labels` is
/// missing". `what()` leaves the backticks out. Python reads `marked()`, and puts in its own names.
class Refusal : public std::invalid_argument {
 public:
  explicit Refusal(const std::string& marked)
      : std::invalid_argument(without_marks(marked)),
        marked_(std::make_shared<const std::string>(marked)) {}

  const std::string& marked() const { return *marked_; }

 private:
  static std::string without_marks(std::string text) {
    std::erase(text, '`');
    return text;
  }

  std::shared_ptr<const std::string> marked_;  ///< shared, so that copying it cannot throw
};

template <class... Parts>
std::string joined(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

/// `function` is the one in namespace kloss that the caller used.
template <class... Parts>
[[noreturn]] void refuse(std::string_view function, const Parts&... parts) {
  throw Refusal(joined("`kloss::", function, "`: ", parts...));
}

}  // namespace kloss::detail
