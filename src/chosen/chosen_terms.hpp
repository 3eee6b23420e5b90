#pragma once

#include "chosen/chosen_call.hpp"

namespace kloss::detail {

/// From whole rows' statistics and chosen logits, computes in double: the log-probabilities, a
/// top-k teacher's divergence, the factors of the unchosen columns, and the gradient of the chosen
/// ones.
struct ChosenTermsJob {
  static constexpr const char* label = "kloss::chosen_terms";
  static constexpr bool chainable = true;
  /// The kernel waits for its loads, so more teams are worth more than more registers.
  static constexpr int teams_per_multiprocessor = 8;

  ChosenCall call;
  ChosenMemory memory;
  Block block;
  RowMemory rows;
  float* gradients;  ///< [rows, count], without the gradient's scale; null if none is wanted

  TeamGrid teams() const { return teams_for_ids(block.rows, call.count); }

  template <class Team>
  KLOSS_INLINE void operator()(const Team& team) const;
};

/// One row of that job. All of a team's threads call each function together.
template <class Team>
class ChosenRowTerms {
 public:
  KLOSS_INLINE ChosenRowTerms(const Team& team, const ChosenTermsJob& job, const RowTask& task)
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

  KLOSS_INLINE ChosenResults compute() {
    ChosenResults results;
    if (spec_.has_top_k()) {
      double value = 0 * checked(statistics_.student_sum);
      if (has_teacher()) value += divergence(results.unchosen);
      results.divergence = value;
    }
    if (job_.gradients == nullptr) return results;
    RowFactors factors = task_.factors(*job_.block.denominators);
    factors.unchosen = {};
    const RowGradient others = Row(spec_, task_.label, statistics_).gradient(factors);
    results.bound = team_.greatest(listed_, 0, [&](int entry, float& largest) {
      const float value = gradient(entry, others, factors.divergence);
      job_.gradients[row_ * job_.call.count + entry] =
          value + job_.block.former_gradient(row_, columns_[entry]);
      largest = Greatest{}(largest, fabsf(value));
    });
    return results;
  }

 private:
  KLOSS_INLINE bool has_teacher() const {
    return spec_.has_top_k() && !job_.call.teacher.is_all_zeros(teacher_);
  }

  KLOSS_INLINE double divergence(UnchosenFactors& factors) {
    const TopKTeacher& teacher = job_.call.teacher;
    normalise();
    ClassTerm sum = team_.reduce(listed_, ClassTerm{}, [&](int entry, ClassTerm& part) {
      ClassTerm::join(part, term(entry));
    });
    const ClassTerm tail = teacher.of_tail(spec_, teacher_, statistics_);
    ClassTerm::join(sum, tail);
    const double nan_or_zero = 0 * teacher_.mass + 0 * log_sum_;  // NaN if either is not finite
    // An infinite slope, of an infinite reverse KL, makes all of the gradient NaN.
    slopes_ = sum.slope + 0 * sum.slope + nan_or_zero;
    factors = teacher.factors(slopes_, tail.slope);
    return (teacher.is_normalised() ? not_negative(sum.value) : sum.value) + nan_or_zero;
  }

  /// To renormalize, it takes the ids' own maximum: the row's may be so high that they underflow.
  KLOSS_INLINE void normalise() {
    max_ = statistics_.student_max;
    double sum = soft_sum(spec_, statistics_);
    if (job_.call.teacher.tail == Tail::renormalize) {
      max_ = team_.greatest(listed_, -FLT_MAX,
                            [&](int entry, float& max) { max = Greatest{}(max, logits_[entry]); });
      team_.sum(listed_, sum, [&](int entry, double& part) { part += exp(log_q(entry)); });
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

  /// The gradient of all terms. For repeated ids, the first entry gets their sum.
  KLOSS_INLINE float gradient(int entry, const RowGradient& others, float divergence) const {
    const int column = columns_[entry];
    if (entry > 0 && columns_[entry - 1] == column) return 0;
    double own = 0;
    if (has_teacher() && divergence != 0)
      own = (term(entry).slope - exp(log_q(entry)) * slopes_) * divergence * spec_.softening;
    const Matrix& upstream = job_.call.upstream;
    for (int same = entry; upstream.data != nullptr && columns_[same] == column; ++same)
      own += element(upstream, task_.number, slots_[same]);
    return others.at_column(logits_[entry], column, task_.label,
                            static_cast<float>(own * spec_.student.gain));
  }

  const Team& team_;
  const ChosenTermsJob& job_;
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

template <class Team>
KLOSS_INLINE void ChosenTermsJob::operator()(const Team& team) const {
  const RowTask task = rows.tasks[team.league_rank()];
  if (task.skipped()) {
    for (int slot = team.team_rank(); slot < call.count; slot += team.team_size())
      call.log_probs.row(task.number).set_float(slot, task.value_if_skipped());
    return;
  }
  ChosenRowTerms<Team> terms(team, *this, task);
  if (call.log_probs.data != nullptr) terms.write_log_probs();
  const ChosenResults results = terms.compute();
  team.team_barrier();
  if (team.team_rank() == 0) rows.tasks[team.league_rank()].chosen = results;
}

}  // namespace kloss::detail
