#pragma once

#include <functional>
#include <mutex>

#include "api/agreement.hpp"
#include "api/error_report.hpp"
#include "api/plan.hpp"
#include "api/workspace.hpp"

namespace kloss::detail {

/// The inside of a Context. Each call goes one way through it: check, plan, run.
class Engine {
 public:
  using Translate = std::function<void(Request&)>;
  using Allocate = std::function<void*(std::size_t)>;

  Engine(const std::any& space, const char* name, const ContextOptions& options);

  static Engine& of(const Context& context);

  /// `translate` fills in the request; with `check_calls`, its errors reach every rank too.
  /// `allocate`, if given, supplies this call's workspace. `peers`, if given, are ranks that make
  /// the same call on other rows, and that learn of one another's DataErrors.
  void run(Verb verb, const Translate& translate, const Allocate& allocate = {},
           Communicator* peers = nullptr);
  void rescale(const Output& gradient, const Factor& factor);
  /// Reports DataError::of_mixed_rows if `mixed`, in this context's memory, is set.
  void refuse_if_mixed(const bool* mixed);
  /// Waits, and throws a DataError that no call has thrown yet.
  void check();
  /// The most workspace that any of `calls` would take. They are checked and planned, but not run.
  std::size_t dry_run(const std::function<void()>& calls);

  void set_budget(std::optional<std::size_t> budget) { budget_ = budget; }

  /// For tests, in place of the device's own or none. All ranks must do the same.
  void set_epilogue(std::unique_ptr<EpilogueGemm> epilogue);
  /// Waits, and tells how many blocks had exponentials that were out of range.
  std::int64_t blocks_made_again() const;
  std::string description() const;

  const ErrorReport& report() const { return report_; }
  Backend& backend() { return *backend_; }
  Gemm& gemm() { return *gemm_; }
  Workspace& workspace() { return workspace_; }

 private:
  class Scope;

  std::optional<std::size_t> budget() const;
  void throw_earlier_error(std::string_view verb) const;
  void throw_error_on_host(std::string_view verb) const;
  const Plan& plan(const Request& request, const Checker& checker, const Planner& planner);
  void queue(std::string_view verb, Call& call, Planner::Parts parts,
             const std::optional<Merger>& peers) const;

  SharedState* state() const { return static_cast<SharedState*>(state_.get()); }

  std::recursive_mutex mutex_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Gemm> gemm_;
  std::unique_ptr<EpilogueGemm> epilogue_;
  std::shared_ptr<void> state_;
  ErrorReport report_;
  Workspace workspace_;
  std::optional<Ranks> ranks_;
  std::optional<Agreement> agreement_;  ///< with `check_calls`
  std::optional<std::size_t> budget_;
  Plan plans_[3];                             ///< each verb's latest
  std::optional<std::size_t> dry_run_bytes_;  ///< set during `dry_run`
};

}  // namespace kloss::detail
