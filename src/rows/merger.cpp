#include "rows/merger.hpp"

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
    return launch(backend_, MergeJob{parts, rows, place, carry_});
  const Messages messages{messages_, Messages::bytes_for(parts.stride), communicator_->size()};
  launch(backend_, MergeJob{parts, rows, place, carry_, messages.header(communicator_->rank())});
  communicator_->all_gather(backend_, messages.first, messages.bytes);
  if (backend_.memory() == Memory::host) {
    backend_.wait();
    if (const DataError error = messages.first_error(); error.found) throw DataErrorFound(error);
  }
  parts.words = Messages::words_of(messages.header(0));
  parts.count = messages.count;
  parts.stride = messages.bytes / std::int64_t{sizeof(std::uint32_t)};
  launch(backend_, CollectJob{parts, rows, messages});
}

}  // namespace kloss::detail
