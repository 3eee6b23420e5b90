#include "chosen/chosen_steps.hpp"

#include "chosen/among.hpp"
#include "chosen/chosen_terms.hpp"
#include "chosen/gather_scatter.hpp"
#include "chosen/listed.hpp"
#include "chosen/sort_ids.hpp"
#include "chosen/top_k.hpp"
#include "rows/copy.hpp"

namespace kloss::detail {

ChosenSteps::ChosenSteps(const Backend& backend, Communicator* communicator, const ChosenCall& call,
                         Work work, std::int64_t rows, std::int64_t group_rows, float* saved,
                         Arena& arena)
    : backend_(backend), communicator_(communicator), call_(call), work_(work), saved_(saved) {
  best_ = arena.take<SortKey>(ranks() * group_rows * call.top_count);
  if (!has_ids()) return;
  const std::int64_t id_rows = call.is_among ? 0 : rows;
  memory_ = {arena.take<int>(rows * (call.count + 1)),
             arena.take<std::uint16_t>(id_rows * call.count), arena.take<ChosenRow>(rows),
             arena.take<ListedTeacher>(id_rows)};
  logits_ = work.statistics ? arena.take<float>(rows * call.count) : saved;
  if (work.gradient) gradients_ = arena.take<float>(group_rows * call.count);
  if (work.both() && call.teacher_log_probs.data != nullptr)
    listed_ = arena.take<ListedColumns>(group_rows);
}

bool ChosenSteps::delays_gradient(const Block& block) const {
  if (!has_ids()) return false;
  return block.accumulate || restricts() ||
         (block.spec.has_top_k() && !call_.teacher.knows_factors_early(block.spec.top_k));
}

void ChosenSteps::start(Block& whole, PrepareJob& prepare) const {
  if (!has_ids()) return;
  whole.chosen = {call_.count, memory_.columns, logits_, listed_};
  prepare.chosen = memory_.rows;
  call_.is_among ? launch(backend_, ListAmongJob{call_, memory_, prepare.labels, whole.rows})
                 : launch(backend_, SortIdsJob{call_, memory_, whole.rows});
  if (work_.statistics) backend_.fill(logits_, whole.rows * call_.count * sizeof(float), 0);
}

void ChosenSteps::before_single_read(const Block& block) const {
  if (block.spec.sums_tail) launch(backend_, ListedJob{block, nullptr});
}

void ChosenSteps::gather(const Block& block) const {
  if (has_ids()) launch(backend_, GatherJob{block});
}

Parts ChosenSteps::restricted_round(const Block& block, std::uint32_t* words) const {
  launch(backend_, RestrictedRoundJob{block, words});
  return Parts::of(block, Fields::first_round, words, 1);
}

void ChosenSteps::after_first_round(const Block& block, const RowMemory& rows, BlockPlace place,
                                    const Tiles& tiles) const {
  if (finds_top_k()) {
    const int rank = communicator_ != nullptr ? communicator_->rank() : 0;
    Block student = block;
    remove_teacher(student.spec);
    launch(backend_, SelectTopJob{student, tiles.parts, tiles.columns, place.first, call_.top_count,
                                  best_ + rank * block.rows * call_.top_count});
  }
  if (!place.last || call_.is_among) return;
  exchange(block);
  if (block.spec.sums_tail) launch(backend_, ListedJob{block, rows.statistics});
  compute_terms(block, rows);
}

void ChosenSteps::exchange(const Block& block) const {
  if (communicator_ == nullptr || block.rows == 0) return;
  if (has_ids()) {
    // Each logit is 0 on all ranks but one, so the sum is exact.
    communicator_->all_reduce(backend_.fork(), block.chosen.logits, block.rows * call_.count);
    backend_.join();
  }
  if (finds_top_k())
    communicator_->all_gather(backend_, best_, block.rows * call_.top_count * sizeof(SortKey));
}

void ChosenSteps::compute_terms(const Block& block, const RowMemory& rows) const {
  if (has_ids() && !call_.is_among)
    launch(backend_, ChosenTermsJob{call_, memory_, block, rows, gradients_});
  if (finds_top_k()) launch(backend_, WriteTopJob{call_, block, rows.statistics, best_, ranks()});
}

void ChosenSteps::differentiate(const Block& block, const RowMemory& rows) const {
  if (call_.is_among) launch(backend_, AmongGradientJob{block, rows, call_.vocab_size, gradients_});
}

void ChosenSteps::scatter(const Block& block, const float* factors) const {
  if (has_ids()) launch(backend_, ScatterJob{block, gradients_, factors});
}

void ChosenSteps::save(std::int64_t rows) const {
  if (!has_ids() || saved_ == nullptr) return;
  launch(backend_, CopyJob{{{logits_}}, {{saved_}}, 1, rows * call_.count});
}

}  // namespace kloss::detail
