#include "api/engine.hpp"

#include <utility>

namespace kloss::detail {
namespace {

[[noreturn]] void refuse_label(std::string_view verb, const BadLabel& bad) {
  if (bad.cause == BadLabel::of_id) {
    refuse(verb, "targets.ids holds ", bad.label, " in row ", bad.row, "; an id must lie in [0, ",
           bad.vocab_size, ") or be -1, which is padding");
  }
  if (bad.cause == BadLabel::of_repeated_id) {
    refuse(verb, "targets.ids holds ", bad.label, " more than once in row ", bad.row,
           "; a teacher's ids must differ, so pad with -1");
  }
  if (bad.cause != BadLabel::of_label) {
    refuse(verb,
           bad.cause == BadLabel::of_student_temperature ? "objective.transform"
                                                         : "objective.teacher_transform",
           ".row_temperatures holds ", bad.temperature, " in row ", bad.row, "; it must lie in [",
           least_scale, ", ", most_scale, "]");
  }
  refuse(verb, "targets.labels holds ", bad.label, " in row ", bad.row,
         "; a label must lie in [0, ", bad.vocab_size, ") or equal targets.ignore_index");
}

class Region {
 public:
  Region(const Backend& backend, const char* verb) : backend_(backend) {
    backend.push_region(std::string("kloss::") + verb);
  }
  Region(const Region&) = delete;
  ~Region() { backend_.pop_region(); }

 private:
  const Backend& backend_;
};

}  // namespace

Engine::Engine(const std::any& space, const char* name, const ContextOptions& options)
    : backend_(make_backend(space, name, options.schedule)),
      gemm_(make_gemm(space, *backend_)),
      epilogue_(options.schedule == Schedule::automatic ? make_epilogue_gemm(space) : nullptr),
      state_(backend_->allocate("kloss::state", sizeof(SharedState))),
      workspace_(*backend_),
      budget_(options.workspace_budget) {
  backend_->fill(state(), sizeof(SharedState), 0);
  if (!options.shard) return;
  const Agreement agreement(*backend_, options.shard->communicator);
  ranks_.emplace(agreement.set_up(options, epilogue_ != nullptr));
  if (!ranks_->all_have_epilogue) epilogue_.reset();
  backend_->start_side_queue();
  if (options.shard->check_calls) agreement_.emplace(agreement);
}

Engine& Engine::of(const Context& context) {
  if (!context.engine_) throw std::invalid_argument("kloss: the context has been moved from");
  return *context.engine_;
}

void Engine::run(Verb verb, const Translate& translate, const Allocate& allocate) {
  const Region region(*backend_, name_of(verb));
  const Ranks* const ranks = ranks_ ? &*ranks_ : nullptr;
  const bool together = agreement_ && !dry_run_bytes_;
  Request request{verb};
  Call call;
  std::optional<Planner::Parts> parts;
  try {
    Checker checker(name_of(verb), backend_->memory());
    translate(request);
    call = check_request(request, checker, ranks, epilogue_ != nullptr);
    const Planner planner(
        call,
        {*backend_, *gemm_, epilogue_.get(), ranks != nullptr ? &ranks->communicator : nullptr},
        ranks);
    const Plan& chosen = plan(request, checker, planner);
    if (call.linear) gemm_->start();
    if (dry_run_bytes_) {
      dry_run_bytes_ = std::max(*dry_run_bytes_, chosen.bytes);
      return;
    }
    void* const memory = allocate ? allocate(chosen.bytes) : workspace_.reserve(chosen.bytes);
    const auto bytes = static_cast<std::int64_t>(chosen.bytes);
    checker.expect_apart({{}, "the workspace"},
                         {memory, Type::boolean, backend_->memory(), 2, {1, bytes}, {0, 1}}, true);
    Arena arena(memory);
    parts.emplace(planner.lay_out(chosen.blocking, arena));
  } catch (const std::exception& error) {
    if (together) agreement_->share_error(error.what());
    throw;
  }
  if (together) agreement_->compare(request, *ranks);
  try {
    queue(name_of(verb), call, *parts);
  } catch (const BadLabelFound& found) {
    refuse_label(name_of(verb), found.label);
  }
}

const Plan& Engine::plan(const Request& request, const Checker& checker, const Planner& planner) {
  const std::optional<std::size_t> budget = ranks_ ? ranks_->least_budget : budget_;
  Plan& latest = plans_[static_cast<int>(request.verb)];
  if (std::vector<double> key = plan_key(request, budget); key != latest.key) {
    latest = planner.plan(checker, budget);
    latest.key = std::move(key);
  }
  return latest;
}

void Engine::queue(std::string_view verb, Call& call, Planner::Parts parts) const {
  RowMemory& rows = parts.rows;
  const auto* sweeper = std::get_if<Sweeper>(&parts.sweep);
  rows.state = state();
  call.block.tasks = rows.tasks;
  call.block.denominators = &state()->denominators;
  call.block.spec.class_weight_scale = &state()->class_weight_scale;
  if (sweeper != nullptr) call.prepare.mailbox = sweeper->mailbox(call.block, call.work);

  parts.chooser.start(call.block, call.prepare);
  backend_->run(call.prepare, rows);
  if (backend_->memory() == Memory::host) report_bad_label(verb);
  if (sweeper != nullptr) {
    sweeper->run(call.block, rows, call.work);
    // The outputs need not wait for the last of the gradient.
    call.finish.beside_gradient = call.work.both() && rows.rows > 0;
  } else if (const auto* blocked = std::get_if<BlockedSweep>(&parts.sweep)) {
    blocked->run(call.block, rows);
  } else {
    std::get<EpilogueSweep>(parts.sweep).run(call.block, rows);
  }
  if (!call.work.statistics) return;
  backend_->run(call.finish, rows);
  parts.chooser.save(rows.rows);
}

std::size_t Engine::dry_run(const std::function<void()>& calls) {
  const std::optional<std::size_t> outer = std::exchange(dry_run_bytes_, 0);
  try {
    calls();
  } catch (...) {
    dry_run_bytes_ = outer;
    throw;
  }
  return *std::exchange(dry_run_bytes_, outer);
}

void Engine::rescale(const Output& gradient, const Factor& factor) const {
  const Region region(*backend_, "rescale");
  Checker checker("rescale", backend_->memory());
  // A vector, such as a bias's gradient, is one row.
  Output matrix = gradient;
  if (gradient.rank == 1) {
    matrix = {gradient.data,           gradient.type,          gradient.memory, 2,
              {1, gradient.extent[0]}, {0, gradient.stride[0]}};
  }
  checker.check({{{}, "gradient"}, logit_types, {2}, {}, nullptr, true}, matrix, true);
  checker.check({{{}, "factor"}, float_type, {}, {}, nullptr, !factor.number}, factor.array, false);
  checker.check({{{}, "factor"}}, factor.number);
  if (factor.number == 1.0 || dry_run_bytes_) return;
  const Rows values{matrix_of(matrix)};
  backend_->run(CopyJob{values,
                        values,
                        matrix.extent[0],
                        matrix.extent[1],
                        {vector_of(factor.array), factor.number.value_or(1)}});
}

void Engine::set_epilogue(std::unique_ptr<EpilogueGemm> epilogue) {
  epilogue_ = std::move(epilogue);
  for (Plan& stale : plans_) stale = {};
}

std::int64_t Engine::blocks_made_again() const {
  std::int64_t count = 0;
  backend_->copy_to_host(&count, &state()->blocks_made_again, sizeof count);
  return count;
}

std::string Engine::description() const {
  return backend_->description() +
         (epilogue_ ? std::string(", epilogue GEMM by ") + epilogue_->name() : "");
}

void Engine::report_bad_label(std::string_view verb) const {
  BadLabel bad{};
  backend_->copy_to_host(&bad, &state()->bad_label, sizeof bad);
  if (!bad.found) return;
  backend_->fill(&state()->bad_label, sizeof bad, 0);
  refuse_label(verb, bad);
}

}  // namespace kloss::detail
