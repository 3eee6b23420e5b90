#include "api/engine.hpp"

#include <utility>

#include "api/checks/check_fields.hpp"

namespace kloss::detail {

namespace {

/// Whether one GEMM writes the weight's whole gradient, with no factor of its own.
bool can_defer_weight(const Call& call, const Blocking& blocking) {
  const std::optional<Sink>& sink = call.linear.weight_gradient;
  return sink && !sink->accumulate && call.linear.student->weight.type != Type::float16 &&
         !call.chosen.restricts && blocking.rows >= call.block.rows &&
         blocking.columns >= call.block.columns;
}

}  // namespace

/// One call, during which no other thread uses the context. Kokkos Tools see it as a region.
class Engine::Scope {
 public:
  Scope(Engine& engine, const char* verb, bool uses_state) : lock_(engine.mutex_), engine_(engine) {
    if (engine.in_call_)
      refuse(verb, "the function of token_loss cannot use the same context; give it another one");
    engine.backend_->begin_call(std::string("kloss::") + verb, uses_state);
    engine.in_call_ = true;
  }
  Scope(const Scope&) = delete;
  ~Scope() {
    engine_.in_call_ = false;
    engine_.backend_->end_call();
  }

 private:
  std::lock_guard<std::recursive_mutex> lock_;
  Engine& engine_;
};

Engine::Engine(const std::any& space, const char* name, const ContextOptions& options)
    : backend_(make_backend(space, name)),
      kernels_(*backend_, options.schedule),
      gemm_(make_gemm(*backend_)),
      producer_(options.schedule == Schedule::automatic ? make_fused_producer(*backend_) : nullptr),
      state_(backend_->allocate("kloss::state", sizeof(SharedState))),
      report_(*backend_),
      workspace_(*backend_),
      budget_(options.workspace_budget) {
  backend_->fill(state(), sizeof(SharedState), 0);
  const auto portable = [&] { return make_portable_producer(*backend_, *gemm_, kernels_); };
  if (!producer_ && kernels_.run_in_teams()) producer_ = portable();
  if (!options.shard) return;
  const Agreement agreement(*backend_, options.shard->communicator);
  ranks_.emplace(agreement.set_up(options, producer_kind()));
  // All ranks must plan alike, so they take the kind of producer that all of them have.
  if (ranks_->producer != producer_kind())
    producer_ = ranks_->producer == ProducerKind::portable ? portable() : nullptr;
  backend_->start_side_queue();
  if (options.shard->check_calls) agreement_.emplace(agreement);
}

Engine& Engine::of(const Context& context) {
  if (!context.engine_) throw std::invalid_argument("kloss: the context has been moved from");
  return *context.engine_;
}

void Engine::run(Verb verb, const Translate& translate, const BindingHooks& hooks) {
  const char* const name = name_of(verb);
  const Scope scope(*this, name, true);
  // Other ranks may not have seen an earlier error yet, and would wait for this rank's collectives.
  // So a collective call is queued before it throws that error.
  const bool collective = ranks_ || hooks.peers != nullptr;
  const bool throws_last = collective && report_.has_error();
  if (!collective && !dry_run_bytes_) throw_earlier_error(name);
  const Ranks* const ranks = ranks_ ? &*ranks_ : nullptr;
  const bool compares_calls = agreement_ && !dry_run_bytes_;
  Request request{verb};
  Call call;
  std::optional<RowFunction> function;
  std::optional<Planner::Parts> parts;
  PeerMessage* peer_messages = nullptr;
  try {
    Checker checker(name, backend_->memory());
    translate(request);
    call = check_request(request, checker, ranks, resources());
    if (verb == Verb::token_loss) {
      call.linear.function = &function.emplace(
          *backend_, call.finish, [&](const Range& rows) { return call_function(request, rows); });
    }
    const Planner planner(call, resources(), ranks);
    const Plan& planned = plan(request, checker, planner, hooks.held_bytes);
    if (call.linear && planned.blocking.rows > 0) gemm_->start();
    if (dry_run_bytes_) {
      dry_run_bytes_ = std::max(*dry_run_bytes_, planned.bytes);
      return;
    }
    call.prepare.options_digest = planned.digest;
    if (planned.blocking.form == Form::distances && call.linear.has_student_terms) {
      call.finish.spec = student_alone(call.finish.spec);
      call.finish.divergence_in_tasks = true;
    }
    const int peers = hooks.peers != nullptr ? hooks.peers->size() : 0;
    const std::size_t peer_bytes = round_up(peers * sizeof(PeerMessage), Arena::alignment);
    void* const workspace = take_workspace(planned.bytes + peer_bytes, hooks, checker);
    if (hooks.deferred_weight != nullptr && planned.bytes <= hooks.most_deferred_bytes &&
        can_defer_weight(call, planned.blocking)) {
      call.linear.deferred_weight = hooks.deferred_weight;
      hooks.deferred_weight->workspace = static_cast<char*>(workspace);
    }
    Arena arena(workspace);
    parts.emplace(planner.lay_out(planned.blocking, arena));
    peer_messages = arena.take<PeerMessage>(peers);
  } catch (const std::exception& error) {
    const auto* refusal = dynamic_cast<const Refusal*>(&error);
    if (compares_calls) agreement_->share_error(refusal ? refusal->marked() : error.what());
    throw;
  }
  if (compares_calls) agreement_->compare(request, *ranks, budget());
  try {
    queue(name, call, *parts, hooks, peer_messages);
  } catch (const DataErrorFound& found) {
    refuse(name, describe(found.error));
  }
  if (throws_last) throw_earlier_error(name);
}

Resources Engine::resources() {
  return {*backend_,
          kernels_,
          *gemm_,
          producer_.get(),
          ranks_ ? &ranks_->communicator : nullptr,
          forces_fast_paths_};
}

std::optional<std::size_t> Engine::budget() const {
  return ranks_ ? ranks_->budget_for(budget_) : budget_;
}

const Plan& Engine::plan(const Request& request, const Checker& checker, const Planner& planner,
                         std::size_t held_bytes) {
  const Budget allowed{budget(), held_bytes};
  Plan& latest = plans_[static_cast<int>(request.verb)];
  if (std::vector<double> key = plan_key(request, allowed); key != latest.key) {
    latest = planner.plan(checker, allowed);
    latest.key = std::move(key);
    if (ranks_) latest.digest = Agreement::digest(request, *ranks_, latest.blocking.rows);
  }
  return latest;
}

void* Engine::take_workspace(std::size_t bytes, const BindingHooks& hooks, Checker& checker) {
  void* const memory = hooks.allocate ? hooks.allocate(bytes) : workspace_.reserve(bytes);
  const Input as_row{
      memory, Type::boolean, backend_->memory(), 2, {1, static_cast<std::int64_t>(bytes)}, {0, 1}};
  checker.expect_apart({{}, "the workspace"}, as_row, true);
  return memory;
}

RowLossVectors Engine::call_function(const Request& request, const Range& rows) {
  const TokenLosses results = request.function({rows.first, rows.first + rows.count});
  Checker checker(name_of(request.verb), backend_->memory());
  check_token_losses(request, results, rows.count, checker);
  return {vector_of(results.loss), vectors_of(results.gradient)};
}

void Engine::queue(std::string_view verb, Call& call, const Planner::Parts& parts,
                   const BindingHooks& hooks, PeerMessage* peer_messages) {
  RowMemory rows = parts.rows;
  rows.state = state();
  rows.report = report_.address();
  call.prepare.memory = call.finish.memory = rows;
  call.block.tasks = rows.tasks;
  call.block.denominators = &state()->denominators;
  const RowFunction* const function = call.linear.function;
  was_chained_ = false;
  const auto* sweeper = std::get_if<Sweeper>(&parts.sweep);
  if (sweeper != nullptr && function == nullptr && call.work.both() &&
      sweeper->reads_once(call.block)) {
    backend_->chains_launches = was_chained_ = true;
    call.prepare.mailbox = sweeper->mailbox(call.block);
    call.finish.polls_statistics = rows.rows > 0;
  }

  Communicator* const peers = hooks.peers;
  if (peers != nullptr) call.prepare.peer_message = peer_messages + peers->rank();
  parts.chosen.start(call.block, call.prepare);
  const auto* head = std::get_if<HeadLoop>(&parts.sweep);
  if (head != nullptr) head->start(call.prepare);
  launch(*backend_, call.prepare);
  if (peers != nullptr) {
    peers->all_gather(*backend_, peer_messages, sizeof(PeerMessage));
    launch(*backend_,
           PeersJob{call.prepare.reduction, rows, peer_messages, peers->size(), hooks.replicas});
  }
  throw_error_on_host(verb);

  if (head != nullptr) {
    head->run(call.block, rows);
  } else if (const auto* sparse = std::get_if<SparseHead>(&parts.sweep)) {
    sparse->run(call.block, rows);
  } else if (function != nullptr) {
    sweeper->before_gradient(call.block, rows, call.work);
    function->run(rows, {0, rows.rows});
    parts.chosen.differentiate(call.block, rows);
    sweeper->gradient(call.block, rows);
  } else {
    sweeper->run(call.block, rows, call.work);
  }
  if (!call.work.statistics) return;
  launch(*backend_, call.finish);
  parts.chosen.save(rows.rows);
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
  checker.sizes.rows = matrix.extent[0];
  const bool is_per_row = factor.array.rank == 1 && factor.array.extent[0] != 1;
  const Shape per_row{1, {{&Sizes::rows, "one for each row of the gradient"}}};
  checker.check(
      {{{}, "factor"}, float_type, is_per_row ? per_row : Shape{}, {}, nullptr, !factor.number},
      factor.array, false);
  checker.check({{{}, "factor"}}, factor.number);
  if (factor.number == 1.0 || dry_run_bytes_) return;
  backend_->chains_launches = was_chained_;
  const Rows values{matrix_of(matrix)};
  launch(*backend_, CopyJob{values, values, matrix.extent[0], matrix.extent[1], value_of(factor)});
}

void Engine::finish_weight(const DeferredWeight& deferred, void* workspace, const Output& gradient,
                           const Factor& factor) {
  const Scope scope(*this, "finish_weight", true);
  gemm_->start();
  deferred.run(resources(), state(), static_cast<char*>(workspace), matrix_of(gradient),
               gradient.extent[0], value_of(factor));
}

void Engine::use_workspace(void* memory, std::size_t bytes) {
  const Scope scope(*this, "use_workspace", false);
  workspace_.borrow(memory, bytes);
}

std::size_t Engine::allocated_bytes() {
  const std::lock_guard lock(mutex_);
  return workspace_.allocated_bytes();
}

ProducerKind Engine::producer_kind() const {
  if (!producer_) return ProducerKind::none;
  return producer_->is_fused() ? ProducerKind::fused : ProducerKind::portable;
}

void Engine::force_fast_paths() {
  forces_fast_paths_ = true;
  for (Plan& stale : plans_) stale = {};
}

std::int64_t Engine::recomputed_blocks() const {
  std::int64_t count = 0;
  backend_->copy_to_host(&count, &state()->recomputed_blocks, sizeof count);
  return count;
}

std::string Engine::description() const {
  return backend_->description() + ", " + kernels_.description() +
         (producer_ ? std::string(", ") + producer_->name() : "");
}

void Engine::refuse_if_mixed(const bool* mixed) {
  const Scope scope(*this, "token_loss", false);
  launch(*backend_, MixedRowsJob{mixed, report_.address()});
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
