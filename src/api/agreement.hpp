// The checks that the ranks of a sharded vocabulary make together. Each throws the same message on
// every rank.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "sweep/backend.hpp"
#include "sweep/ranks.hpp"

namespace kloss::detail {

class Agreement {
 public:
  /// Checks that the ranks' columns follow one another from 0.
  Agreement(const Backend& backend, const ContextOptions& options);

  const Ranks& ranks() const { return ranks_; }
  bool checks_calls() const { return checks_calls_; }

  /// Throws the first rank's `error` that is not empty, or else names the first line of `summary`
  /// that differs between two ranks.
  void compare(std::string_view verb, const std::string& error, const std::string& summary) const;

 private:
  /// Waits for the device.
  template <class Record>
  std::vector<Record> gather(const Record& own) const;
  void check_coverage();

  const Backend& backend_;
  Ranks ranks_;
  bool checks_calls_;
  std::shared_ptr<void> records_;
};

}  // namespace kloss::detail
