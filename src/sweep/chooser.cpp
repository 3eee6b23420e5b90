#include "sweep/chooser.hpp"

namespace kloss::detail {

Chooser::Chooser(const Backend& backend, Communicator* communicator, const ChosenCall& call,
                 Work work, std::int64_t rows, std::int64_t group_rows, float* saved, Arena& arena)
    : backend_(backend), communicator_(communicator), call_(call), work_(work), saved_(saved) {
  best_ = arena.take<SortKey>(ranks() * group_rows * call.top_count);
  if (!has_ids()) return;
  memory_ = {arena.take<int>(rows * (call.count + 1)), arena.take<std::uint16_t>(rows * call.count),
             arena.take<ChosenRow>(rows), arena.take<ListedTeacher>(rows)};
  logits_ = work.statistics ? arena.take<float>(rows * call.count) : saved;
  if (work.gradient) patches_ = arena.take<float>(group_rows * call.count);
  if (work.both() && call.teacher_log_probs.data != nullptr)
    listed_ = arena.take<ListedColumns>(group_rows);
}

void Chooser::start(Block& whole, PrepareJob& prepare) const {
  if (!has_ids()) return;
  whole.chosen = {call_.count, memory_.columns, logits_, listed_};
  prepare.chosen = memory_.rows;
  backend_.run(ChooseJob{call_, memory_, whole.rows});
  if (work_.statistics) backend_.fill(logits_, whole.rows * call_.count * sizeof(float), 0);
}

void Chooser::save(std::int64_t rows) const {
  if (!has_ids() || saved_ == nullptr) return;
  backend_.run(CopyJob{{{logits_}}, {{saved_}}, 1, rows * call_.count});
}

bool Chooser::delays_gradient(const Block& block) const {
  if (!has_ids()) return false;
  return block.accumulate ||
         (block.spec.has_top_k() && !call_.teacher.knows_factors_early(block.spec.top_k));
}

void Chooser::anticipate(const Block& block) const {
  if (block.spec.sums_tail) backend_.run(ListedJob{block, nullptr});
}

void Chooser::pick(const Block& block) const {
  if (has_ids()) backend_.run(PickJob{block});
}

void Chooser::complete(const Block& block, const RowMemory& rows, BlockPlace place,
                       const Tiles& tiles) const {
  if (selects()) {
    const int rank = communicator_ != nullptr ? communicator_->rank() : 0;
    SelectJob job{block, tiles, place.first, call_.top_count,
                  best_ + rank * block.rows * call_.top_count};
    remove_teacher(job.block.spec);
    backend_.run(job);
  }
  if (!place.last) return;
  exchange(block);
  if (block.spec.sums_tail) backend_.run(ListedJob{block, rows.statistics});
  weigh(block, rows);
}

void Chooser::exchange(const Block& block) const {
  if (communicator_ == nullptr || block.rows == 0) return;
  if (has_ids()) {
    // All ranks but one hold 0, so the sum is exact.
    communicator_->all_reduce(backend_.fork(), block.chosen.logits, block.rows * call_.count);
    backend_.join();
  }
  if (selects())
    communicator_->all_gather(backend_, best_, block.rows * call_.top_count * sizeof(SortKey));
}

void Chooser::weigh(const Block& block, const RowMemory& rows) const {
  if (has_ids()) backend_.run(WeighJob{call_, memory_, block, rows, patches_});
  if (selects()) backend_.run(RankJob{call_, block, rows.statistics, best_, ranks()});
}

void Chooser::patch(const Block& block, const float* factors) const {
  if (has_ids()) backend_.run(PatchJob{block, patches_, factors});
}

}  // namespace kloss::detail
