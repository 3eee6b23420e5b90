// A Python caller has no contexts, so each call raises the bad data that any context has found.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <string>
#include <vector>

#include "api/checks/error_report.hpp"

namespace kloss::python {

/// The reports of all contexts on a GPU. The interpreter's lock guards the list.
class ErrorReports {
 public:
  /// The list is never freed: at exit Kokkos may have stopped, and a forked child lacks pinned
  /// memory.
  static ErrorReports& all() {
    static ErrorReports* current = [] {
      pthread_atfork(nullptr, nullptr, [] { current = new ErrorReports; });
      return new ErrorReports;
    }();
    return *current;
  }

  void add(const detail::ErrorReport& report) {
    std::erase_if(reports_, [](const auto& old) { return old.is_last_copy() && !old.has_error(); });
    reports_.push_back(report);
  }

  bool has_error() const {
    return std::any_of(reports_.begin(), reports_.end(),
                       [](const auto& report) { return report.has_error(); });
  }

  /// Throws all reported errors, one to a line.
  void throw_errors() const {
    std::string text;
    for (const detail::ErrorReport& report : reports_) {
      if (const auto error = report.take())
        text += (text.empty() ? "kloss: " : "\nkloss: ") + describe_earlier(*error);
    }
    if (!text.empty()) throw detail::Refusal(text);
  }

 private:
  std::vector<detail::ErrorReport> reports_;
};

}  // namespace kloss::python
