#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kloss/kloss.hpp"

namespace kloss::perf {

/// One call to time. `Case::help` lists the values of the text members.
struct Case {
  std::string loss = "ce";
  std::int64_t rows = 0;
  std::int64_t vocab = 0;
  std::string type;
  std::string verb = "fused";
  std::string schedule = "auto";

  /// Throws std::invalid_argument for an unknown key or value.
  void set(const std::string& key, const std::string& value);
  std::string name() const;

  Objective objective() const;
  Type element() const;
  bool has_labels() const;

  static const char* const help;
};

/// The value of flag `key`, which must be a positive integer.
std::int64_t count(const std::string& key, const std::string& text);

/// The cases of docs/performance.md.
std::vector<Case> standard_cases(Memory memory);

/// What a case is unless a flag says otherwise.
Case default_case(Memory memory);

}  // namespace kloss::perf
