#include "sweep/schedule.hpp"

#include "rows/slicing.hpp"
#include "sweep/host/rows.hpp"

namespace kloss::detail {

SweepKernels::SweepKernels(const Backend& backend, Schedule schedule)
    : backend_(backend),
      on_host_vectors_(schedule == Schedule::automatic && backend.memory() == Memory::host) {
  if (schedule != Schedule::automatic) return;
  plans_[0] = SingleReadPlan::of(backend.limits(), false);
  plans_[1] = SingleReadPlan::of(backend.limits(), true);
}

std::string SweepKernels::description() const {
  if (on_host_vectors_) return best_host_rows(Type::float32).instructions;
  return plans_[0].most_slices > 0 ? "single-read schedule" : "portable schedule";
}

int SweepKernels::slices(const Block& block) const {
  return on_host_vectors_ ? 1 : Slicing(block).slices;
}

int SweepKernels::finest_slices(const Block& block) const {
  const SingleReadPlan& plan = plan_for(block);
  return plan.most_slices > 0 ? Slicing(block, plan.slice_bytes).slices : slices(block);
}

bool SweepKernels::can_read_once(const Block& block) const {
  return on_host_vectors_ || finest_slices(block) <= plan_for(block).most_slices;
}

std::int64_t SweepKernels::word_capacity(const Block& block) const {
  return 1 + block.rows * finest_slices(block) * word_count(block.spec, Fields::all);
}

std::int64_t SweepKernels::mailbox_words(const Block& block) const {
  return finest_slices(block) > 1 ? word_capacity(block) : 0;
}

void SweepKernels::run(const Block& block, Pass pass) const {
  pass.plan = plan_for(block);
  if (on_host_vectors_) {
    const HostRows kernels = best_host_rows(block.student.type);
    return launch(backend_, HostRowsJob{block, pass, kernels, backend_.threads()});
  }
  with_storage(block.student.type,
               [&]<class T>(T) { run_team_pass<T>(backend_, block, pass, host_team_size); });
}

}  // namespace kloss::detail
