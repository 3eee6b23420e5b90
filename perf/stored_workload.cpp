// Stored logits, against a copy of them.
#include "expectation.hpp"
#include "workload.hpp"

namespace kloss::perf {
namespace {

class StoredWorkload final : public Workload {
 public:
  StoredWorkload(const Machine& machine, World& world, const Case& shape)
      : Workload(machine, world, shape),
        original_(random({shape.rows, width_}, 1 + 2 * start_, logit_spread)),
        student_(matrix()),
        result_(shape.verb == "fused_out" || shape.is_split() ? matrix() : student_) {
    logits_ = Input(student_.array);
    gradient_ = result_.array;
    if (!shape.has_teacher()) return;
    teacher_ = random({shape.rows, width_}, 2 + 2 * start_, logit_spread);
    targets_.teacher = Input(teacher_.array);
  }

 private:
  Buffer matrix() const { return machine_.allocate(case_.element(), {case_.rows, width_}); }

  void restore() const override { machine_.copy(student_, original_); }
  void run_floor() const override { restore(); }

  /// A copy is one read and one write. Shards are read again after their collective.
  double floor_factor() const override {
    const bool writes = case_.verb != "forward";
    const bool twice = writes && (case_.is_split() || case_.transport != "none");
    return ((case_.has_teacher() ? 2 : 1) * (twice ? 2 : 1) + (writes ? 1 : 0)) / 2.0;
  }

  reference::Matrix checked(const Buffer& buffer) const {
    reference::Matrix rows(0, case_.vocab);
    for (const std::int64_t row : checked_rows_) {
      const std::vector<double> values = from_all_ranks(buffer.part(row, 1, 0, width_));
      rows.values.insert(rows.values.end(), values.begin(), values.end());
      ++rows.rows;
    }
    return rows;
  }

  void describe(reference::Problem& problem) const override {
    problem.logits = checked(original_);
    if (case_.has_teacher()) problem.teacher = checked(teacher_);
  }

  void check_gradient(const reference::Result& expected) const override {
    expect("the gradient", expected.gradient.values.data(), checked(result_).values,
           case_.element());
  }

  Buffer original_;
  Buffer student_;
  Buffer result_;
  Buffer teacher_;
};

}  // namespace

std::unique_ptr<Workload> stored_workload(const Machine& machine, World& world, const Case& shape) {
  return std::make_unique<StoredWorkload>(machine, world, shape);
}

}  // namespace kloss::perf
