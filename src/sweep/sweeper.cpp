#include "sweep/sweeper.hpp"

namespace kloss::detail {

Sweeper::Sweeper(const Backend& backend, const Block& largest, Arena& arena)
    : backend_(backend),
      schedule_(backend.schedule()),
      words_(arena.take<std::uint32_t>(schedule_.word_capacity(largest))) {}

void Sweeper::statistics(const Block& block, RowStatistics* rows) const {
  round(block, Pass::softmax, rows);
  if (block.plan.has_mixture()) round(block, Pass::mixture, rows);
}

void Sweeper::gradient(const Block& block, RowStatistics* rows) const {
  schedule_.run(block, {Pass::gradient, rows, words_});
}

void Sweeper::both(const Block& block, RowStatistics* rows) const {
  if (schedule_.can_read_once(block)) {
    schedule_.run(block, {Pass::single_read, rows, words_});
  } else {
    statistics(block, rows);
    gradient(block, rows);
  }
}

void Sweeper::round(const Block& block, Pass::Kind kind, RowStatistics* rows) const {
  const Pass pass{kind, rows, words_};
  schedule_.run(block, pass);
  const std::int64_t stride = block.rows * word_count(block.plan, pass.round());
  backend_.run(
      MergeJob{block.plan, pass.round(), block.rows, words_, schedule_.slices(block), stride, rows});
}

}  // namespace kloss::detail
