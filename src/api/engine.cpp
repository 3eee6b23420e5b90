#include "api/engine.hpp"

#include <utility>

namespace kloss::detail {

/// One call, during which no other thread uses the context. Kokkos's tools see it as a region.
class Engine::Scope {
 public:
  Scope(Engine& engine, const char* verb, bool uses_state)
      : lock_(engine.mutex_), backend_(*engine.backend_) {
    backend_.begin_call(uses_state);
    backend_.push_region(std::string("kloss::") + verb);
  }
  Scope(const Scope&) = delete;
  ~Scope() {
    backend_.pop_region();
    backend_.end_call();
  }

 private:
  std::lock_guard<std::recursive_mutex> lock_;
  Backend& backend_;
};

Engine::Engine(const std::any& space, const char* name, const ContextOptions& options)
    : backend_(make_backend(space, name, options.schedule)),
      gemm_(make_gemm(space, *backend_)),
      epilogue_(options.schedule == Schedule::automatic ? make_epilogue_gemm(space) : nullptr),
      state_(backend_->allocate("kloss::state", sizeof(SharedState))),
      report_(*backend_),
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

void Engine::run(Verb verb, const Translate& translate, const Allocate& allocate,
                 Communicator* peers) {
  const Scope scope(*this, name_of(verb), true);
  // Other ranks may not have seen an earlier error yet, and would wait for this one's collectives.
  const bool throws_last = (ranks_ || peers != nullptr) && report_.has_error();
  if (!ranks_ && peers == nullptr && !dry_run_bytes_) throw_earlier_error(name_of(verb));
  const Ranks* const ranks = ranks_ ? &*ranks_ : nullptr;
  const bool together = agreement_ && !dry_run_bytes_;
  Request request{verb};
  Call call;
  std::optional<Planner::Parts> parts;
  std::optional<Merger> with_peers;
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
    call.prepare.options_digest = chosen.digest;
    const std::size_t needed =
        chosen.bytes + (peers != nullptr ? Merger::bytes_to_share_error(*peers) : 0);
    void* const memory = allocate ? allocate(needed) : workspace_.reserve(needed);
    const auto bytes = static_cast<std::int64_t>(needed);
    checker.expect_apart({{}, "the workspace"},
                         {memory, Type::boolean, backend_->memory(), 2, {1, bytes}, {0, 1}}, true);
    Arena arena(memory);
    parts.emplace(planner.lay_out(chosen.blocking, arena));
    if (peers != nullptr) with_peers.emplace(*backend_, peers, Block{}, false, arena);
  } catch (const std::exception& error) {
    if (together) agreement_->share_error(error.what());
    throw;
  }
  if (together) agreement_->compare(request, *ranks, budget());
  try {
    queue(name_of(verb), call, *parts, with_peers);
  } catch (const DataErrorFound& found) {
    refuse(name_of(verb), describe(found.error));
  }
  if (throws_last) throw_earlier_error(name_of(verb));
}

std::optional<std::size_t> Engine::budget() const {
  return ranks_ ? ranks_->budget_for(budget_) : budget_;
}

const Plan& Engine::plan(const Request& request, const Checker& checker, const Planner& planner) {
  Plan& latest = plans_[static_cast<int>(request.verb)];
  if (std::vector<double> key = plan_key(request, budget()); key != latest.key) {
    latest = planner.plan(checker, budget());
    latest.key = std::move(key);
    if (ranks_) latest.digest = Agreement::digest(request, *ranks_, latest.blocking.rows);
  }
  return latest;
}

void Engine::queue(std::string_view verb, Call& call, Planner::Parts parts,
                   const std::optional<Merger>& peers) const {
  RowMemory& rows = parts.rows;
  const auto* sweeper = std::get_if<Sweeper>(&parts.sweep);
  rows.state = state();
  rows.report = report_.address();
  call.prepare.ranks_report |= peers.has_value();
  call.block.tasks = rows.tasks;
  call.block.denominators = &state()->denominators;
  call.block.spec.class_weight_scale = &state()->class_weight_scale;
  if (sweeper != nullptr) call.prepare.mailbox = sweeper->mailbox(call.block, call.work);

  parts.chooser.start(call.block, call.prepare);
  backend_->run(call.prepare, rows);
  if (peers) peers->share_error(rows);
  throw_error_on_host(verb);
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
  const std::lock_guard lock(mutex_);
  const std::optional<std::size_t> outer = std::exchange(dry_run_bytes_, 0);
  try {
    calls();
  } catch (...) {
    dry_run_bytes_ = outer;
    throw;
  }
  return *std::exchange(dry_run_bytes_, outer);
}

void Engine::rescale(const Output& gradient, const Factor& factor) {
  const Scope scope(*this, "rescale", false);
  if (!dry_run_bytes_) throw_earlier_error("rescale");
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

void Engine::refuse_if_mixed(const bool* mixed) {
  const Scope scope(*this, "token_loss", false);
  backend_->run(MixedRowsJob{mixed, report_.address()});
  throw_error_on_host("token_loss");
}

void Engine::check() {
  const Scope scope(*this, "check", true);
  backend_->wait();
  throw_earlier_error("Context::check");
}

void Engine::throw_earlier_error(std::string_view verb) const {
  if (const auto error = report_.take()) refuse(verb, describe_earlier(*error));
}

void Engine::throw_error_on_host(std::string_view verb) const {
  if (backend_->memory() != Memory::host) return;
  backend_->wait();
  if (const auto error = report_.take()) refuse(verb, describe(*error));
}

}  // namespace kloss::detail
