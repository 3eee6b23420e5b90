#include "sweep/sweeper.hpp"

namespace kloss::detail {

Sweeper::Sweeper(const Backend& backend, Communicator* communicator, const Chooser& chooser,
                 const Block& largest, bool carries, Arena& arena)
    : schedule_(backend.schedule()),
      words_(arena.take<std::uint32_t>(schedule_.word_capacity(largest))),
      merger_(backend, communicator, largest, carries, arena),
      chooser_(chooser) {}

bool Sweeper::reads_once(const Block& block) const {
  return !merger_.is_sharded() && schedule_.can_read_once(block) &&
         !chooser_.delays_gradient(block);
}

Mailbox Sweeper::mailbox(const Block& block, Work work) const {
  if (!work.both() || !reads_once(block)) return {};
  return {words_, schedule_.mailbox_words(block), word_count(block.spec, Fields::all)};
}

void Sweeper::run(const Block& block, const RowMemory& rows, Work work) const {
  if (work.both() && reads_once(block)) {
    chooser_.anticipate(block);
    schedule_.run(block, {Pass::single_read, rows.statistics, words_});
    chooser_.weigh(block, rows);
    return chooser_.patch(block);
  }
  work.statistics ? statistics(block, rows) : chooser_.weigh(block, rows);
  if (work.gradient) gradient(block, rows);
}

void Sweeper::round(const Block& block, Pass::Kind kind, const RowMemory& rows,
                    BlockPlace place) const {
  const Pass pass{kind, rows.statistics, words_};
  schedule_.run(block, pass);
  const std::int64_t words = block.rows * word_count(block.spec, pass.round());
  merger_.merge({block.spec, pass.round(), words_, schedule_.slices(block), words}, rows, place);
  if (kind != Pass::first_round) return;
  chooser_.pick(block);
  chooser_.complete(block, rows, place);
}

void Sweeper::statistics(const Block& block, const RowMemory& rows) const {
  round(block, Pass::first_round, rows);
  if (block.spec.second_round) round(block, Pass::second_round, rows);
}

void Sweeper::gradient(const Block& block, const RowMemory& rows) const {
  schedule_.run(block, {Pass::gradient, rows.statistics, words_});
  chooser_.patch(block);
}

}  // namespace kloss::detail
