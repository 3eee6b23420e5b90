#include "sweep/sweeper.hpp"

#include "rows/copy.hpp"

namespace kloss::detail {

Sweeper::Sweeper(const SweepKernels& kernels, const Merger& merger, const ChosenSteps& chosen,
                 const Block& largest, Arena& arena)
    : kernels_(kernels),
      words_(arena.take<std::uint32_t>(kernels.word_capacity(largest))),
      merger_(merger),
      chosen_(chosen) {}

bool Sweeper::reads_once(const Block& block) const {
  return !merger_.is_sharded() && kernels_.can_read_once(block) && !chosen_.delays_gradient(block);
}

Mailbox Sweeper::mailbox(const Block& block) const {
  if (!reads_once(block)) return {};
  return {words_, kernels_.mailbox_words(block), word_count(block.spec, Fields::all)};
}

void Sweeper::run(const Block& block, const RowMemory& rows, Work work) const {
  if (work.both() && reads_once(block)) {
    chosen_.before_single_read(block);
    kernels_.run(block, {Pass::single_read, rows.statistics, words_});
    chosen_.compute_terms(block, rows);
    return chosen_.scatter(block);
  }
  before_gradient(block, rows, work);
  if (!work.gradient) return;
  chosen_.differentiate(block, rows);
  gradient(block, rows);
}

void Sweeper::run_alone(const Block& block, const RowMemory& rows) const {
  const Mailbox words = mailbox(block);
  kernels_.backend().fill(words.words, words.count * sizeof blank_word, blank_word & 0xff);
  run(block, rows, {.statistics = true, .gradient = true});
}

void Sweeper::round(const Block& block, Pass::Kind kind, const RowMemory& rows,
                    BlockPlace place) const {
  if (kind == Pass::first_round) chosen_.gather(block);
  merger_.merge(chosen_.restricts() ? chosen_.restricted_round(block, words_)
                                    : sweep(block, {kind, rows.statistics, words_}),
                rows, place);
  if (kind == Pass::first_round) chosen_.after_first_round(block, rows, place);
}

Parts Sweeper::sweep(const Block& block, const Pass& pass) const {
  kernels_.run(block, pass);
  return Parts::of(block, pass.round(), words_, kernels_.slices(block));
}

void Sweeper::before_gradient(const Block& block, const RowMemory& rows, Work work) const {
  if (!work.statistics) return chosen_.compute_terms(block, rows);
  round(block, Pass::first_round, rows);
  if (block.spec.second_round) round(block, Pass::second_round, rows);
}

void Sweeper::gradient(const Block& block, const RowMemory& rows) const {
  if (!chosen_.restricts()) {
    kernels_.run(block, {Pass::gradient, rows.statistics, words_});
  } else if (!block.accumulate) {
    launch(kernels_.backend(), CopyJob::zeros({block.gradient}, block.rows, block.width));
  }
  chosen_.scatter(block);
}

}  // namespace kloss::detail
