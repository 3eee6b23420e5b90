#pragma once

#include <functional>
#include <mutex>

#include "api/checks/agreement.hpp"
#include "api/checks/error_report.hpp"
#include "api/plan.hpp"
#include "api/workspace.hpp"

namespace kloss::detail {

/// What the Python binding may add to a call.
struct BindingHooks {
  /// If given, it supplies this call's workspace.
  std::function<void*(std::size_t)> allocate;
  /// If given, the ranks that make the same call on other rows; see rows/peers.hpp.
  Communicator* peers = nullptr;
  int replicas = 1;
  std::size_t held_bytes = 0;  ///< see Budget
  /// If given, a call that fits one block and this much workspace leaves its weight's gradient
  /// unwritten, and fills this in. The binding must then hold the workspace for `finish_weight`.
  DeferredWeight* deferred_weight = nullptr;
  std::size_t most_deferred_bytes = 0;
};

/// The implementation of a Context. It checks each call, plans it, and queues its kernels.
class Engine {
 public:
  using Translate = std::function<void(Request&)>;

  Engine(const std::any& space, const char* name, const ContextOptions& options);

  static Engine& of(const Context& context);

  /// `translate` fills in the request. It runs inside this call so that, with `check_calls`, its
  /// errors reach every rank too.
  void run(Verb verb, const Translate& translate, const BindingHooks& hooks = {});
  void rescale(const Output& gradient, const Factor& factor);
  /// `gradient` is like the one that the deferring call was given.
  void finish_weight(const DeferredWeight& deferred, void* workspace, const Output& gradient,
                     const Factor& factor);
  /// Reports DataError::of_mixed_rows if `*mixed`, which is in this context's memory, is set.
  void refuse_if_mixed(const bool* mixed);
  /// Waits, and throws any DataError that no call has thrown yet.
  void check();
  /// The most workspace that any of `calls` would take. They are checked and planned, but not run.
  std::size_t dry_run(const std::function<void()>& calls);

  void set_budget(std::optional<std::size_t> budget) { budget_ = budget; }
  void use_workspace(void* memory, std::size_t bytes);

  std::size_t allocated_bytes();
  std::string description() const;
  ProducerKind producer_kind() const;
  const ErrorReport& report() const { return report_; }
  Backend& backend() { return *backend_; }
  Gemm& gemm() { return *gemm_; }

  // For tests.

  /// Small calls then take the paths of large ones. They store a 16-bit form wherever one serves,
  /// skip rows however few there are, and treat no row of a sparse head as long. All ranks must do
  /// the same.
  void force_fast_paths();
  /// Waits, and returns how many blocks had a row whose exponentials were out of range.
  std::int64_t recomputed_blocks() const;
  const Plan& latest_plan(Verb verb) const { return plans_[static_cast<int>(verb)]; }
  SweepKernels& kernels() { return kernels_; }

 private:
  class Scope;

  Resources resources();
  std::optional<std::size_t> budget() const;
  const Plan& plan(const Request& request, const Checker& checker, const Planner& planner,
                   std::size_t held_bytes);
  void* take_workspace(std::size_t bytes, const BindingHooks& hooks, Checker& checker);
  RowLossVectors call_function(const Request& request, const Range& rows);
  void queue(std::string_view verb, Call& call, const Planner::Parts& parts,
             const BindingHooks& hooks, PeerMessage* peer_messages);
  void throw_earlier_error(std::string_view verb) const;
  /// A call on the host can wait for its kernels at no cost, and so throws bad data at once.
  void throw_error_on_host(std::string_view verb) const;

  SharedState* state() const { return static_cast<SharedState*>(state_.get()); }

  std::recursive_mutex mutex_;
  bool in_call_ = false;
  bool was_chained_ = false;  ///< the latest call, whose chain a `rescale` continues
  std::unique_ptr<Backend> backend_;
  SweepKernels kernels_;
  std::unique_ptr<Gemm> gemm_;
  std::unique_ptr<Producer> producer_;
  bool forces_fast_paths_ = false;
  std::shared_ptr<void> state_;
  ErrorReport report_;
  Workspace workspace_;
  std::optional<Ranks> ranks_;
  std::optional<Agreement> agreement_;  ///< set with `check_calls`
  std::optional<std::size_t> budget_;
  Plan plans_[4];                             ///< each verb's latest
  std::optional<std::size_t> dry_run_bytes_;  ///< set during `dry_run`
};

}  // namespace kloss::detail
