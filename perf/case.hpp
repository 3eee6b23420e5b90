#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kloss/kloss.hpp"

namespace kloss::perf {

/// One call to time. `Case::help` says what the members mean.
struct Case {
  std::string loss = "ce";
  std::int64_t rows = 0;
  std::int64_t vocab = 0;
  std::string type;
  std::string verb = "fused";
  std::int64_t hidden = 0;
  std::int64_t teacher_hidden = 0;
  std::string logits = "f32";
  std::string head = "trained";
  std::int64_t budget = 0;
  std::int64_t dropped = 0;
  std::int64_t idle = 0;
  std::int64_t kept = 0;
  std::int64_t top = 0;
  std::string ids = "zipf";
  std::string transport = "none";
  std::string schedule = "auto";
  std::string launch = "calls";
  double target = 0;  ///< the ratio that the project aims for on its own hardware, or 0

  /// Throws std::invalid_argument for an unknown key or value.
  void set(const std::string& key, const std::string& value);
  std::string name() const;

  Objective objective() const;
  Type element() const;
  bool is_split() const;
  bool has_labels() const;
  bool has_teacher() const;  ///< with logits

  static const char* const help;
};

/// The value of flag `key`, which must be an integer from `least` to `most`.
std::int64_t count(const std::string& key, const std::string& text, std::int64_t least = 1,
                   std::int64_t most = 1 << 30);

/// What a case is unless a flag says otherwise.
Case default_case(Memory memory, int ranks);

/// The cases of docs/performance.md.
std::vector<Case> standard_cases(Memory memory, int ranks);

}  // namespace kloss::perf
