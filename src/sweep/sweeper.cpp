#include "sweep/sweeper.hpp"

namespace kloss::detail {

Sweeper::Sweeper(const Backend& backend, Communicator* communicator, const Block& largest,
                 bool carries, Arena& arena)
    : backend_(backend),
      schedule_(backend.schedule()),
      communicator_(communicator),
      words_(arena.take<std::uint32_t>(schedule_.word_capacity(largest))),
      carry_(arena.take<Statistics<double>>(carries ? largest.rows : 0)) {
  if (communicator == nullptr) return;
  const std::int64_t words = largest.rows * word_count(largest.spec, Fields::first_round);
  messages_ = arena.take<char>(communicator->size() * Messages::bytes_for(words));
}

bool Sweeper::reads_once(const Block& block) const {
  return communicator_ == nullptr && schedule_.can_read_once(block);
}

Mailbox Sweeper::mailbox(const Block& block, Work work) const {
  return {words_, work.both() && reads_once(block) ? schedule_.mailbox_words(block) : 0};
}

void Sweeper::run(const Block& block, const RowMemory& rows, Work work) const {
  if (work.both() && reads_once(block)) {
    return schedule_.run(block, {Pass::single_read, rows.statistics, words_});
  }
  if (work.statistics) statistics(block, rows);
  if (work.gradient) gradient(block, rows);
}

void Sweeper::round(const Block& block, Pass::Kind kind, const RowMemory& rows,
                    BlockPlace place) const {
  const Pass pass{kind, rows.statistics, words_};
  schedule_.run(block, pass);
  const std::int64_t words = block.rows * word_count(block.spec, pass.round());
  const Parts slices{block.spec, pass.round(), words_, schedule_.slices(block), words};
  if (communicator_ == nullptr || !place.last) {
    return backend_.run(MergeJob{slices, rows, place, carry_});
  }
  const Messages messages{messages_, Messages::bytes_for(words), communicator_->size()};
  backend_.run(MergeJob{slices, rows, place, carry_, messages.header(communicator_->rank())});
  collect(slices, messages, rows);
}

void Sweeper::collect(Parts parts, const Messages& messages, const RowMemory& rows) const {
  communicator_->all_gather(backend_, messages.first, messages.bytes);
  if (backend_.memory() == Memory::host) {
    backend_.wait();
    if (const BadLabel bad = messages.first_bad_label(); bad.found) throw BadLabelFound(bad);
  }
  parts.words = Messages::words_of(messages.header(0));
  parts.count = messages.count;
  parts.stride = messages.bytes / std::int64_t{sizeof(std::uint32_t)};
  backend_.run(CollectJob{parts, rows, messages});
}

void Sweeper::statistics(const Block& block, const RowMemory& rows) const {
  round(block, Pass::first_round, rows);
  if (block.spec.second_round) round(block, Pass::second_round, rows);
}

void Sweeper::gradient(const Block& block, const RowMemory& rows) const {
  schedule_.run(block, {Pass::gradient, rows.statistics, words_});
}

}  // namespace kloss::detail
