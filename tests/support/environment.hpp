#pragma once

#include <cstdlib>
#include <optional>
#include <string>

namespace kloss::test {

/// Sets an environment variable while it lives.
class Variable {
 public:
  Variable(const char* name, const char* value) : name_(name) {
    if (const char* former = std::getenv(name)) former_ = former;
    setenv(name, value, 1);
  }
  Variable(const Variable&) = delete;
  ~Variable() { former_ ? setenv(name_, former_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> former_;
};

}  // namespace kloss::test
