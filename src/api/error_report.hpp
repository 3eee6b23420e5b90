#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "sweep/backend.hpp"

namespace kloss::detail {

/// Where a context's kernels leave their first DataError. The host reads it without waiting.
/// Copies share that place, and may outlive the context.
class ErrorReport {
 public:
  explicit ErrorReport(const Backend& backend)
      : error_(std::static_pointer_cast<DataError>(
            backend.allocate_pinned("kloss::error_report", sizeof(DataError)))) {
    *error_ = {};
  }

  DataError* address() const { return error_.get(); }
  bool has_error() const { return std::atomic_ref(error_->found).load(std::memory_order_acquire); }
  bool is_last_copy() const { return error_.use_count() == 1; }
  /// Makes room for the next one.
  std::optional<DataError> take() const;

 private:
  std::shared_ptr<DataError> error_;
};

/// What went wrong, and what to do about it.
std::string describe(const DataError& error);

/// The same for an error that a device met in a call that has returned.
std::string describe_earlier(const DataError& error);

}  // namespace kloss::detail
