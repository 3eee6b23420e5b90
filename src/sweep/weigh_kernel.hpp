#pragma once

#include "lanes/reducer.hpp"
#include "lanes/small_teams.hpp"
#include "lanes/wide.hpp"
#include "sweep/chosen_jobs.hpp"
#include "terms/row.hpp"

namespace kloss::detail {

/// One row of a WeighJob, on all of a team's threads. An entry is a place in its sorted ids.
template <class Team>
class Weighing {
 public:
  KLOSS_INLINE Weighing(const Team& team, const WeighJob& job, const RowTask& task)
      : team_(team),
        job_(job),
        task_(task),
        row_(team.league_rank()),
        spec_(spec_of_row(job.block.spec, task.temperatures)),
        statistics_(job.rows.statistics[row_].load(job.block.spec)),
        columns_(job.block.chosen.of(task)),
        logits_(job.block.chosen.logits + row_ * job.call.count),
        slots_(job.memory.slots + std::int64_t{task.number} * job.call.count),
        teacher_(job.memory.teachers[task.number]),
        listed_(teacher_.count) {}

  KLOSS_INLINE void write_log_probs() const {
    const Vector output = job_.call.log_probs.row(task_.number);
    for (int entry = team_.team_rank(); entry < job_.call.count; entry += team_.team_size()) {
      output.set_float(
          slots_[entry],
          entry < listed_ ? NormaliserTerms::log_prob(spec_, statistics_, logits_[entry]) : 0);
    }
  }

  KLOSS_INLINE ChosenResults weigh() {
    ChosenResults results;
    if (spec_.has_top_k()) {
      double value = 0 * checked(statistics_.student_sum);
      if (is_taught()) value += divergence(results.unchosen);
      results.divergence = value;
    }
    if (job_.patches == nullptr) return results;
    RowFactors factors = task_.factors(*job_.block.denominators);
    factors.unchosen = {};
    const RowGradient others = Row(spec_, task_.label, statistics_).gradient(factors);
    const auto add = [&](int entry, float& largest) {
      const float value = gradient(entry, others, factors.divergence);
      job_.patches[row_ * job_.call.count + entry] = value + former_gradient(entry);
      largest = Greatest{}(largest, fabsf(value));
    };
    reduce_in_team(team_, listed_, add, Kokkos::Max<float>(results.bound));
    results.bound = Greatest{}(results.bound, 0.0F);
    return results;
  }

 private:
  KLOSS_INLINE bool is_taught() const {
    return spec_.has_top_k() && !job_.call.teacher.is_silent(teacher_);
  }

  KLOSS_INLINE double divergence(UnchosenFactors& factors) {
    const TopKTeacher& teacher = job_.call.teacher;
    normalise();
    ClassTerm sum;
    const auto add = [&](int entry, ClassTerm& part) { ClassTerm::join(part, term(entry)); };
    reduce_in_team(team_, listed_, add, Reducer(sum, ClassTerm{}));
    const ClassTerm tail = teacher.of_tail(spec_, teacher_, statistics_);
    ClassTerm::join(sum, tail);
    const double defined = 0 * teacher_.mass + 0 * log_sum_;
    // An infinite slope, of an infinite reverse KL, makes all of the gradient NaN.
    slopes_ = sum.slope + 0 * sum.slope + defined;
    factors = teacher.factors(slopes_, tail.slope);
    return (teacher.is_normalised() ? not_negative(sum.value) : sum.value) + defined;
  }

  /// Over S, the row's maximum may be too far above for a float.
  KLOSS_INLINE void normalise() {
    max_ = statistics_.student_max;
    double sum = soft_sum(spec_, statistics_);
    if (job_.call.teacher.tail == Tail::renormalize) {
      const auto raise = [&](int entry, float& max) { max = Greatest{}(max, logits_[entry]); };
      reduce_in_team(team_, listed_, raise, Kokkos::Max<float>(max_));
      const auto add = [&](int entry, double& part) { part += exp(log_q(entry)); };
      reduce_in_team(team_, listed_, add, Kokkos::Sum<double>(sum));
    }
    log_sum_ = log(checked(sum));
  }

  KLOSS_INLINE double log_q(int entry) const {
    return ln2 * spec_.soft_bits * MaxShift(spec_.student, max_).shifted(logits_[entry]) - log_sum_;
  }

  KLOSS_INLINE ClassTerm term(int entry) const {
    const float log_prob = element(job_.call.teacher_log_probs, task_.number, slots_[entry]);
    return TopKTeacher::of_class(spec_, job_.call.teacher.log_p(teacher_, log_prob), log_q(entry));
  }

  /// Of all terms. A run of equal ids has it in its first entry, summed in the order of the ids.
  KLOSS_INLINE float gradient(int entry, const RowGradient& others, float divergence) const {
    const int column = columns_[entry];
    if (entry > 0 && columns_[entry - 1] == column) return 0;
    double own = 0;
    if (is_taught() && divergence != 0)
      own = (term(entry).slope - exp(log_q(entry)) * slopes_) * divergence * spec_.softening;
    const Matrix& upstream = job_.call.upstream;
    for (int same = entry; upstream.data != nullptr && columns_[same] == column; ++same)
      own += element(upstream, task_.number, slots_[same]);
    return others.at_column(logits_[entry], column, task_.label,
                            static_cast<float>(own * spec_.student.gain));
  }

  KLOSS_INLINE float former_gradient(int entry) const {
    const Block& block = job_.block;
    const int column = block.place_of(columns_[entry]);
    return block.accumulate && column != no_column ? element(block.gradient, row_, column) : 0;
  }

  const Team& team_;
  const WeighJob& job_;
  const RowTask& task_;
  std::int64_t row_;
  LossSpec spec_;
  Statistics<float> statistics_;
  const int* columns_;
  const float* logits_;
  const std::uint16_t* slots_;
  ListedTeacher teacher_;
  int listed_;  ///< the entries before the padding
  float max_ = 0;
  double log_sum_ = 0;
  double slopes_ = 0;
};

/// One team for each row.
struct WeighKernel {
  WeighJob job;

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const {
    const RowTask task = job.rows.tasks[team.league_rank()];
    const Matrix& log_probs = job.call.log_probs;
    if (task.skipped()) {
      for (int slot = team.team_rank(); slot < job.call.count; slot += team.team_size())
        log_probs.row(task.number).set_float(slot, task.value_if_skipped());
      return;
    }
    Weighing<Team> weighing(team, job, task);
    if (log_probs.data != nullptr) weighing.write_log_probs();
    const ChosenResults results = weighing.weigh();
    team.team_barrier();
    if (team.team_rank() == 0) job.rows.tasks[team.league_rank()].chosen = results;
  }
};

}  // namespace kloss::detail
