#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "backend/backend.hpp"
#include "rows/data_error.hpp"

namespace kloss::detail {

/// Where a context's kernels leave their first DataError. The host reads it without waiting.
/// Copies share the same memory, and may outlive the context.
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
  /// Returns the error, if there is one, and clears it.
  std::optional<DataError> take() const;

 private:
  std::shared_ptr<DataError> error_;
};

/// The cause and the remedy, marked for a Refusal.
std::string describe(const DataError& error);

/// That message, for an error that a device found after its call had returned.
std::string describe_earlier(const DataError& error);

}  // namespace kloss::detail
