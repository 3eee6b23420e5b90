#include "api/call.hpp"

#include <cmath>

#include "api/checker.hpp"
#include "api/linear_check.hpp"
#include "api/objective_check.hpp"

namespace kloss::detail {
namespace {

bool same_array(const Input& a, const Input& b) {
  return a.data == b.data && a.type == b.type && a.rank == b.rank && a.extent == b.extent &&
         (a.stride[0] == b.stride[0] || a.extent[0] < 2) &&
         (a.stride[1] == b.stride[1] || a.extent[1] < 2);
}

class CallBuilder {
 public:
  CallBuilder(const Request& request, Memory memory, const Ranks* ranks)
      : request_(request),
        objective_(request.objective),
        checker_(request.verb, memory),
        ranks_(ranks) {}

  Call build() {
    call_.work.gradient = request_.gradient != nullptr;
    std::visit([&](const auto& logits) { add_student(logits); }, request_.logits);
    call_.block.plan = make_plan(checker_, objective_, request_.targets, vocab_size_);
    if (call_.block.plan.has_teacher()) {
      std::visit([&](const auto& teacher) { add_teacher(teacher); }, request_.targets.teacher);
    }
    add_row_inputs();
    add_reduction();
    if (request_.outputs != nullptr) add_outputs(*request_.outputs);
    if (request_.upstream != nullptr) add_upstream(*request_.upstream);
    if (request_.save != nullptr && *request_.save) add_saved({"saved", *request_.save});
    if (request_.saved != nullptr) add_saved({"saved", *request_.saved});
    checker_.expect_no_overlap();
    call_.finish.plan = call_.block.plan;
    return call_;
  }

 private:
  Extent rows() const { return {call_.block.rows, "one for each row of the logits"}; }
  bool reduces() const { return objective_.reduction != Reduction::none; }

  /// Null if the verb makes no gradient.
  template <class Kind>
  const Kind* gradient_as(const char* advice) const {
    const Kind* gradient = std::get_if<Kind>(request_.gradient);
    if (call_.work.gradient && gradient == nullptr) checker_.refuse(advice);
    return gradient;
  }

  void add_student(const Input& logits) {
    const auto* gradient = gradient_as<Destination>(
        "gradient is a LinearGradient; the gradient of stored logits is one array");
    Argument argument("logits", logits);
    argument.written = gradient != nullptr && same_array(gradient->array, logits);
    call_.block.student = checker_.matrix(argument, logit_types);
    set_shape(logits.extent[0], logits.extent[1]);
    if (gradient != nullptr) add_gradient(*gradient, argument.written);
  }

  void add_student(const Linear& linear) {
    const auto* gradient = gradient_as<LinearGradient>(
        "gradient is one array; the gradient of a Linear is a LinearGradient");
    call_.linear.student = check_linear(checker_, "logits", linear);
    set_shape(linear.hidden.extent[0], linear.weight.extent[0]);
    if (gradient != nullptr) check_linear_gradient(checker_, linear, *gradient, call_.linear);
  }

  void set_shape(std::int64_t count, std::int64_t width) {
    if (count > most_rows) checker_.refuse("logits has ", count, " rows; the most is ", most_rows);
    if (width > most_columns) {
      checker_.refuse("logits has ", width, " columns; the most is ", most_columns);
    }
    const RankShare own = ranks_ != nullptr ? ranks_->own() : RankShare{0, width};
    const std::int64_t total = ranks_ != nullptr ? ranks_->total_width : width;
    if (width != own.width) {
      checker_.refuse("logits has ", width, " columns; it must have ", own.width,
                      ", which is shard.width");
    }
    vocab_size_ = objective_.vocab_size.value_or(total);
    if (!objective_.vocab_size && total == 0) {
      checker_.refuse("logits has no columns; a vocabulary needs at least one");
    }
    if (vocab_size_ < 1 || vocab_size_ > total) {
      checker_.refuse("objective.vocab_size is ", vocab_size_, "; it must lie in [1, ", total,
                      "], the width of the logits", ranks_ != nullptr ? " over all ranks" : "");
    }
    Block& block = call_.block;
    block.rows = count;
    block.width = static_cast<int>(width);
    block.first_column = static_cast<int>(own.start);
    block.columns = own.columns(vocab_size_);
  }

  void add_gradient(const Destination& destination, bool in_place) {
    Block& block = call_.block;
    block.accumulate = destination.accumulate;
    if (in_place) {
      if (block.accumulate)
        checker_.refuse("gradient is added to the logits themselves; give it a buffer of its own");
      block.gradient = block.student;
      return;
    }
    const Argument argument("gradient", destination.array);
    block.gradient = checker_.matrix(argument, {block.student.type});
    checker_.expect_extent(argument, 0, rows());
    checker_.expect_extent(argument, 1, {block.width, "as the logits do"});
  }

  void add_teacher(const Input& values) {
    const Argument argument("targets.teacher", values);
    call_.block.teacher = checker_.matrix(argument, logit_types);
    checker_.expect_extent(argument, 0, rows());
    expect_teacher_width(values.extent[1]);
  }

  void add_teacher(const Probabilities& probabilities) { add_teacher(probabilities.values); }

  void add_teacher(const Linear& linear) {
    call_.linear.teacher = check_linear(checker_, "targets.teacher", linear);
    checker_.expect_extent({"targets.teacher.hidden", linear.hidden}, 0, rows());
    expect_teacher_width(linear.weight.extent[0]);
  }

  void expect_teacher_width(std::int64_t width) const {
    if (width >= call_.block.columns) return;
    checker_.refuse("targets.teacher has ", width,
                    " columns; it must have at least the vocabulary's ", call_.block.columns,
                    ". If the logits are padded, set objective.vocab_size");
  }

  void add_row_inputs() {
    const Targets& targets = request_.targets;
    PrepareJob& job = call_.prepare;
    job.weights = call_.block.plan.weights;
    job.vocab_size = vocab_size_;
    job.ranks_report = ranks_ != nullptr && request_.outputs != nullptr;
    call_.linear.skip_dropped_rows = targets.skip_dropped_rows;
    job.ignore_index = targets.ignore_index;
    job.labels = checker_.vector({"targets.labels", targets.labels}, index_types, rows());
    job.mask = checker_.vector({"targets.mask", targets.mask},
                               {Type::boolean, Type::int32, Type::int64}, rows());
    job.row_weights.vector =
        checker_.vector({"targets.row_weights", targets.row_weights}, float_type, rows());
    const Vector class_weights =
        checker_.adjacent_vector({"targets.class_weights", targets.class_weights}, float_type,
                                 {vocab_size_, "one for each class of the vocabulary"});
    job.class_weights = static_cast<const float*>(class_weights.data);
    call_.block.plan.class_weights = job.class_weights;
  }

  void add_reduction() {
    const Reduction reduction = objective_.reduction;
    const Factor& divisor = objective_.divisor;
    if (reduction < Reduction::none || reduction > Reduction::mean) {
      checker_.refuse("objective.reduction is ", static_cast<int>(reduction),
                      "; it must be none, sum or mean");
    }
    if (divisor && !reduces()) {
      checker_.refuse("objective.divisor is set; it needs Reduction::sum or Reduction::mean");
    }
    if (divisor.number && !std::isfinite(*divisor.number)) {
      checker_.refuse("objective.divisor is ", *divisor.number, "; it must be finite");
    }
    call_.prepare.mean = reduction == Reduction::mean && !divisor;
    call_.prepare.divisor = {
        checker_.scalar({"objective.divisor", divisor.array},
                        {Type::float32, Type::float64, Type::int32, Type::int64}),
        divisor.number.value_or(1)};
  }

  /// Checks that each term in `given` exists, and has the statistics gather what it needs.
  template <class Array>
  void use_terms(const char* owner, const Terms<Array>& given) {
    Plan& plan = call_.block.plan;
    if (!plan.labels && (given.cross_entropy || given.log_prob)) {
      checker_.refuse(owner, given.log_prob ? "log_prob" : "cross_entropy",
                      " needs targets.labels");
    }
    if (!plan.has_teacher() && given.divergence) {
      checker_.refuse(owner, "divergence needs objective.divergence, which is none");
    }
    if (given.entropy) plan.entropy = true;
  }

  /// Returns whether any term was given.
  template <class Array>
  bool add_row_terms(const char* owner, const Terms<Array>& given, Terms<Vector>& vectors) {
    use_terms(owner, given);
    bool any = false;
    for_each_term(
        [&](const char* name, const Array& array, Vector& vector) {
          if (!array) return;
          vector = checker_.vector({std::string(owner) + name, array}, float_type, rows());
          any = true;
        },
        term_names, given, vectors);
    return any;
  }

  void add_outputs(const Outputs& outputs) {
    FinishJob& job = call_.finish;
    call_.work.statistics = true;
    const Argument loss("outputs.loss", outputs.loss);
    if (reduces()) {
      job.loss = checker_.scalar(loss, float_type);
    } else {
      job.row_loss = checker_.vector(loss, float_type, rows());
    }
    add_row_terms("outputs.rows.", outputs.rows, job.rows);
    use_terms("outputs.reduced.", outputs.reduced);
    for_each_term(
        [&](const char* term, const Output& array, Vector& scalar) {
          if (!array) return;
          const std::string name = std::string("outputs.reduced.") + term;
          if (!reduces()) checker_.refuse(name, " needs Reduction::sum or Reduction::mean");
          scalar = checker_.scalar({name, array}, float_type);
        },
        term_names, outputs.reduced, job.reduced);
    job.argmax = checker_.vector({"outputs.argmax", outputs.argmax}, index_types, rows());
    job.count = checker_.scalar({"outputs.count", outputs.count}, index_types);
    call_.block.plan.argmax = static_cast<bool>(outputs.argmax);
  }

  void add_upstream(const Upstream& upstream) {
    PrepareJob& job = call_.prepare;
    job.has_own_upstream = add_row_terms("upstream.rows.", upstream.rows, job.own_upstream);
    const Argument loss("upstream.loss", upstream.loss.array);
    job.upstream = {reduces() || loss.array.rank == 0 ? checker_.scalar(loss, float_type)
                                                      : checker_.vector(loss, float_type, rows()),
                    upstream.loss.number.value_or(job.has_own_upstream ? 0 : 1)};
  }

  void add_saved(const Argument& argument) {
    const Matrix saved = checker_.matrix(argument, float_type);
    checker_.expect_extent(argument, 0, rows());
    checker_.expect_extent(argument, 1, {saved_width, "which is kloss::saved_width"});
    if (call_.block.rows > 1 && saved.pitch != saved_width) {
      checker_.refuse("saved has a row stride of ", saved.pitch, "; it must be ", saved_width);
    }
    call_.saved = static_cast<RowStatistics*>(saved.data);
    // Which terms get an upstream gradient is not known yet.
    if (argument.written) call_.block.plan.entropy = true;
  }

  const Request& request_;
  const Objective& objective_;
  Checker checker_;
  const Ranks* ranks_;
  std::int64_t vocab_size_ = 0;
  Call call_;
};

}  // namespace

Call check_request(const Request& request, Memory memory, const Ranks* ranks) {
  return CallBuilder(request, memory, ranks).build();
}

}  // namespace kloss::detail
