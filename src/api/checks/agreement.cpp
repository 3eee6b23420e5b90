#include "api/checks/agreement.hpp"

#include <iomanip>
#include <numeric>

#include "api/call.hpp"
#include "simd/wide.hpp"

namespace kloss::detail {
namespace {

constexpr std::string_view constructor = "Context";

Communicator& usable(Communicator* communicator) {
  if (communicator == nullptr) refuse(constructor, "`shard.communicator` is null");
  const int rank = communicator->rank();
  if (rank < 0 || rank >= communicator->size()) {
    refuse(constructor, "`shard.communicator` is rank ", rank, " of ", communicator->size());
  }
  return *communicator;
}

/// Returns the width over all ranks.
std::int64_t check_coverage(const std::vector<RankShare>& shares) {
  std::vector<int> order(shares.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return shares[a].start < shares[b].start; });
  std::int64_t end = 0;
  int previous = 0;
  for (const int rank : order) {
    const auto [start, width] = shares[rank];
    if (start < 0 || width < 0 || width > most_columns - start) {
      refuse(constructor, "rank ", rank, " has `shard.start` ", start, " and `shard.width` ", width,
             "; its columns must lie in [0, ", most_columns, ")");
    }
    if (width == 0) continue;
    if (start > end) refuse(constructor, "no rank holds the columns [", end, ", ", start, ")");
    if (start < end)
      refuse(constructor, "ranks ", previous, " and ", rank, " both hold column ", start);
    end = start + width;
    previous = rank;
  }
  if (end == 0) refuse(constructor, "no rank holds any column");
  return end;
}

std::size_t columns_of(const Input& array) { return array.rank == 2 ? array.extent[1] : 1; }

/// An array's elements, row by row, copied from wherever they are.
std::vector<double> elements_of(const Backend& backend, const Input& array) {
  const std::int64_t rows = array.rank == 0 ? 1 : array.extent[0];
  const auto columns = static_cast<std::int64_t>(columns_of(array));
  const Matrix given{const_cast<void*>(array.data), array.stride[0], array.type};
  std::vector<double> values(rows * columns);
  std::vector<char> packed(values.size() * size_of(array.type));
  const Matrix copy{packed.data(), columns, array.type};
  const std::int64_t run = given.pitch == columns ? rows : 1;
  for (std::int64_t row = 0; row < rows; row += run)
    backend.copy_to_host(copy.at(row), given.at(row), run * columns * size_of(array.type));
  for (std::int64_t i = 0; i < rows * columns; ++i)
    values[i] = logit_types.has(array.type) ? element(copy, 0, i) : copy.row(0).real(i);
  return values;
}

void describe_shape(std::ostream& text, const ArrayField& field, const Input& array) {
  if (field.agree == Agree::nothing) return;
  text << field.name << " is "
       << (!array                        ? "absent"
           : field.agree == Agree::shape ? name_of(array.type)
                                         : "given")
       << '\n';
  for (int axis = 0; (field.agree == Agree::shape || array.rank == 2) && axis < array.rank;
       ++axis) {
    if (field.shape.extent[axis].differs_by_shard()) continue;
    text << (axis == 0 ? "the row" : "the column") << " count of " << field.name << " is "
         << array.extent.at(axis) << '\n';
  }
}

void describe_values(std::ostream& text, const Backend& backend, const ArrayField& field,
                     const Input& array, bool in_full) {
  if (!array || field.agree != Agree::values) return;
  const std::vector<double> values = elements_of(backend, array);
  if (!in_full) {
    text << std::hash<std::string_view>{}(
        {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(double)});
    return;
  }
  for (std::size_t i = 0; i < values.size(); ++i)
    text << field.name << " holds " << values[i] << " in row " << i / columns_of(array) << '\n';
}

/// Describes a call, with one fact on each line. `add_values(text, field, array)` may add what an
/// array holds.
template <class AddValues>
std::string describe_call(const Request& request, const Ranks& ranks,
                          std::optional<std::size_t> budget, AddValues add_values) {
  std::ostringstream text;
  const auto fact = [&](const auto& name, std::optional<double> number) {
    text << name << " is ";
    (number ? text << *number : text << "absent") << '\n';
  };
  text << std::setprecision(17) << "the call is " << name_of(request.verb) << "\nthe shards are";
  for (const RankShare& share : ranks.shares)
    text << " [" << share.start << ", " << share.start + share.width << ")";
  fact("\n`the workspace budget`", budget);
  auto visit = Overloaded{[&](const OptionField& field, const auto& value, const auto&) {
                            if (field.agree != Agree::nothing) fact(field.name, number_of(value));
                          },
                          [&](const ArrayField& field, const Input& array, const auto&) {
                            describe_shape(text, field, array);
                            add_values(text, field, array);
                          }};
  FieldTable(request, visit).walk();
  return text.str();
}

}  // namespace

struct Agreement::Record {
  std::size_t digest;
  std::int64_t failed;
  // For `set_up`.
  RankShare share;
  std::int64_t checks_calls;
  std::int64_t has_budget;
  std::size_t budget;
  std::int64_t producer;
};

Agreement::Agreement(const Backend& backend, Communicator* communicator)
    : backend_(backend),
      communicator_(usable(communicator)),
      records_(backend.allocate("kloss::agreement", communicator_.size() * sizeof(Record))) {}

Ranks Agreement::set_up(const ContextOptions& options, ProducerKind producer) const {
  const Shard& shard = *options.shard;
  const std::vector<Record> all =
      meet({0,
            0,
            {shard.start, shard.width},
            shard.check_calls,
            options.workspace_budget.has_value(),
            options.workspace_budget.value_or(0),
            static_cast<std::int64_t>(producer)},
           [](bool) { return "a context is being made, as for a new shard, width or vocab_size"; });
  Ranks ranks{communicator_};
  for (const Record& each : all) {
    if (each.checks_calls != all[0].checks_calls) {
      refuse(constructor, "`shard.check_calls` differs between rank 0 and rank ",
             &each - all.data());
    }
    ranks.shares.push_back(each.share);
    ranks.producer = std::min(ranks.producer, static_cast<ProducerKind>(each.producer));
    ranks.first_budgets.push_back(each.has_budget != 0 ? std::optional(each.budget) : std::nullopt);
  }
  ranks.total_width = check_coverage(ranks.shares);
  return ranks;
}

std::uint32_t Agreement::digest(const Request& request, const Ranks& ranks,
                                std::int64_t block_rows) {
  const std::string facts = describe_call(request, ranks, std::nullopt, [](const auto&...) {});
  return static_cast<std::uint32_t>(std::hash<std::string>{}(facts + std::to_string(block_rows)));
}

void Agreement::compare(const Request& request, const Ranks& ranks,
                        std::optional<std::size_t> budget) const {
  meet({}, [&](bool in_full) {
    return describe_call(request, ranks, budget,
                         [&](std::ostream& text, const ArrayField& field, const Input& array) {
                           describe_values(text, backend_, field, array, in_full);
                         });
  });
}

void Agreement::share_error(const std::string& error) const {
  meet({.failed = 1}, [&](bool) { return error; });
}

std::vector<Agreement::Record> Agreement::meet(Record own, const Describe& describe) const {
  own.digest = std::hash<std::string>{}(describe(false));
  std::vector<Record> all = gather(&own, 1, records_.get());
  const auto failed =
      std::find_if(all.begin(), all.end(), [](const Record& each) { return each.failed != 0; });
  const auto odd = std::find_if(all.begin(), all.end(),
                                [&](const Record& each) { return each.digest != all[0].digest; });
  if (failed == all.end() && odd == all.end()) return all;

  const std::vector<std::string> texts =
      gather_text(failed == all.end() || own.failed != 0 ? describe(true) : "");
  const auto rank = (failed != all.end() ? failed : odd) - all.begin();
  if (failed != all.end()) throw Refusal(texts[rank] + " (on rank " + std::to_string(rank) + ")");
  std::istringstream first(texts[0]);
  std::istringstream other(texts[rank]);
  std::string expected;
  std::string line;
  while (std::getline(first, expected) && std::getline(other, line) && line == expected) {
  }
  throw Refusal("kloss: the ranks disagree: on rank 0 " + expected + ", but on rank " +
                std::to_string(rank) + " " + line);
}

std::vector<std::string> Agreement::gather_text(std::string own) const {
  const std::size_t length = round_up(own.size() + 1, 8);
  const std::vector<std::size_t> lengths = gather(&length, 1, records_.get());
  own.resize(*std::max_element(lengths.begin(), lengths.end()));
  const auto buffer = backend_.allocate("kloss::agreement", own.size() * lengths.size());
  const std::vector<char> all = gather(own.data(), own.size(), buffer.get());
  std::vector<std::string> texts;
  for (std::size_t first = 0; first < all.size(); first += own.size())
    texts.emplace_back(&all[first]);
  return texts;
}

template <class T>
std::vector<T> Agreement::gather(const T* own, std::size_t count, void* buffer) const {
  std::vector<T> all(count * communicator_.size());
  backend_.copy_from_host(static_cast<T*>(buffer) + count * communicator_.rank(), own,
                          count * sizeof(T));
  try {
    communicator_.all_gather(backend_, buffer, count * sizeof(T));
  } catch (const std::invalid_argument&) {
    throw;
  } catch (const std::exception& error) {
    throw std::runtime_error(std::string("kloss: not every rank came to this call; one may have "
                                         "skipped a backward, or ended. ") +
                             error.what());
  }
  backend_.copy_to_host(all.data(), buffer, all.size() * sizeof(T));
  return all;
}

}  // namespace kloss::detail
