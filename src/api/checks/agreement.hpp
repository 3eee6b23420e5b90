// The checks that the ranks of a sharded vocabulary make together. Each throws the same message on
// every rank. All start with the same collective, so ranks that run different checks do not hang.
#pragma once

#include <functional>

#include "api/request.hpp"
#include "backend/backend.hpp"
#include "kloss/context.hpp"
#include "rows/ranks.hpp"

namespace kloss::detail {

/// Every function but `digest` waits for the device.
class Agreement {
 public:
  /// A checksum of all that `compare` looks at, except what the arrays hold. Budgets may differ, so
  /// long as they give the same number of rows in a block.
  static std::uint32_t digest(const Request& request, const Ranks& ranks, std::int64_t block_rows);

  Agreement(const Backend& backend, Communicator* communicator);

  /// Checks that the ranks' columns follow one another from 0.
  Ranks set_up(const ContextOptions& options, ProducerKind producer) const;
  /// Names the first field of the table that differs between two ranks.
  void compare(const Request& request, const Ranks& ranks, std::optional<std::size_t> budget) const;
  /// A rank that has failed calls this in place of either check.
  void share_error(const std::string& error) const;

 private:
  struct Record;
  /// Gives one fact on each line. An array's contents are a checksum, unless `in_full`.
  using Describe = std::function<std::string(bool in_full)>;

  /// Gathers all ranks' records. Throws if a rank has failed, or if their descriptions differ.
  std::vector<Record> meet(Record own, const Describe& describe) const;
  std::vector<std::string> gather_text(std::string own) const;
  /// `own` has a multiple of 8 bytes, and `buffer` room for every rank's.
  template <class T>
  std::vector<T> gather(const T* own, std::size_t count, void* buffer) const;

  const Backend& backend_;
  Communicator& communicator_;
  std::shared_ptr<void> records_;
};

}  // namespace kloss::detail
