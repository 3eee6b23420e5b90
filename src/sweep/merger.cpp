#include "sweep/merger.hpp"

namespace kloss::detail {

Merger::Merger(const Backend& backend, Communicator* communicator, const Block& largest,
               bool carries, Arena& arena)
    : backend_(backend),
      communicator_(communicator),
      carry_(arena.take<Statistics<double>>(carries ? largest.rows : 0)) {
  if (communicator == nullptr) return;
  const std::int64_t words = largest.rows * word_count(largest.spec, Fields::first_round);
  messages_ = arena.take<char>(communicator->size() * Messages::bytes_for(words));
}

void Merger::merge(Parts parts, const RowMemory& rows, BlockPlace place) const {
  if (communicator_ == nullptr || !place.last)
    return backend_.run(MergeJob{parts, rows, place, carry_});
  exchange(parts, rows, place, true);
}

void Merger::share_error(RowMemory rows) const {
  rows.rows = 0;
  exchange({.round = Fields::first_round}, rows, {}, false);
}

void Merger::exchange(Parts parts, const RowMemory& rows, BlockPlace place, bool same_rows) const {
  const Messages messages{messages_, Messages::bytes_for(parts.stride), communicator_->size(),
                          same_rows};
  backend_.run(MergeJob{parts, rows, place, carry_, messages.header(communicator_->rank())});
  communicator_->all_gather(backend_, messages.first, messages.bytes);
  if (backend_.memory() == Memory::host) {
    backend_.wait();
    if (const DataError error = messages.first_error(); error.found) throw DataErrorFound(error);
  }
  parts.words = Messages::words_of(messages.header(0));
  parts.count = messages.count;
  parts.stride = messages.bytes / std::int64_t{sizeof(std::uint32_t)};
  backend_.run(CollectJob{parts, rows, messages});
}

}  // namespace kloss::detail
