#include "api/agreement.hpp"

#include <algorithm>
#include <numeric>
#include <sstream>

#include "api/checker.hpp"

namespace kloss::detail {
namespace {

constexpr std::string_view constructor = "Context";

struct SetUp {
  RankShare share;
  std::int64_t checks_calls;
  std::int64_t has_budget;
  std::size_t budget;
};

struct CallRecord {
  char error[512];
  char summary[3584];
};

Communicator& communicator_of(const Shard& shard) {
  if (shard.communicator == nullptr) refuse(constructor, "shard.communicator is null");
  const int rank = shard.communicator->rank();
  const int size = shard.communicator->size();
  if (rank < 0 || rank >= size) {
    refuse(constructor, "shard.communicator is rank ", rank, " of ", size);
  }
  return *shard.communicator;
}

}  // namespace

Agreement::Agreement(const Backend& backend, const ContextOptions& options)
    : backend_(backend),
      ranks_{communicator_of(*options.shard)},
      checks_calls_(options.shard->check_calls),
      records_(backend.allocate(
          "kloss::agreement",
          ranks_.communicator.size() * (checks_calls_ ? sizeof(CallRecord) : sizeof(SetUp)))) {
  const Shard& shard = *options.shard;
  const std::vector<SetUp> all = gather(SetUp{{shard.start, shard.width},
                                              checks_calls_,
                                              options.workspace_budget.has_value(),
                                              options.workspace_budget.value_or(0)});
  for (const SetUp& each : all) {
    if (each.checks_calls != all[0].checks_calls) {
      refuse(constructor, "shard.check_calls differs between rank 0 and rank ", &each - all.data());
    }
    ranks_.shares.push_back(each.share);
    if (each.has_budget != 0) {
      ranks_.least_budget = std::min(each.budget, ranks_.least_budget.value_or(each.budget));
    }
  }
  check_coverage();
}

template <class Record>
std::vector<Record> Agreement::gather(const Record& own) const {
  Communicator& communicator = ranks_.communicator;
  auto* const records = static_cast<Record*>(records_.get());
  std::vector<Record> all(communicator.size());
  backend_.copy_from_host(records + communicator.rank(), &own, sizeof own);
  communicator.all_gather(backend_, records, sizeof own);
  backend_.copy_to_host(all.data(), records, all.size() * sizeof own);
  return all;
}

void Agreement::check_coverage() {
  const std::vector<RankShare>& shares = ranks_.shares;
  std::vector<int> order(shares.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return shares[a].start < shares[b].start; });
  std::int64_t& end = ranks_.total_width;
  int previous = 0;
  for (const int rank : order) {
    const std::int64_t start = shares[rank].start;
    const std::int64_t width = shares[rank].width;
    if (start < 0 || width < 0 || width > most_columns - start) {
      refuse(constructor, "rank ", rank, " has shard.start ", start, " and shard.width ", width,
             "; its columns must lie in [0, ", most_columns, ")");
    }
    if (width == 0) continue;
    if (start > end) refuse(constructor, "no rank holds the columns [", end, ", ", start, ")");
    if (start < end) {
      refuse(constructor, "ranks ", previous, " and ", rank, " both hold column ", start);
    }
    end = start + width;
    previous = rank;
  }
  if (end == 0) refuse(constructor, "no rank holds any column");
}

void Agreement::compare(std::string_view verb, const std::string& error,
                        const std::string& summary) const {
  CallRecord own{};
  error.copy(own.error, sizeof own.error - 1);
  summary.copy(own.summary, sizeof own.summary - 1);
  const std::vector<CallRecord> all = gather(own);
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    if (all[rank].error[0] == '\0') continue;
    throw std::invalid_argument(all[rank].error + (" (on rank " + std::to_string(rank) + ")"));
  }
  for (std::size_t rank = 1; rank < all.size(); ++rank) {
    std::istringstream first(all[0].summary);
    std::istringstream other(all[rank].summary);
    for (std::string expected, line; std::getline(first, expected) && std::getline(other, line);) {
      if (line == expected) continue;
      refuse(verb, "the ranks disagree: on rank 0 ", expected, ", but on rank ", rank, " ", line);
    }
  }
}

}  // namespace kloss::detail
