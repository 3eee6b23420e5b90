#pragma once

#include <functional>

#include "api/agreement.hpp"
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
  /// `allocate`, if given, supplies this call's workspace.
  void run(Verb verb, const Translate& translate, const Allocate& allocate = {});
  void rescale(const Output& gradient, const Factor& factor) const;
  /// Waits, and throws if a call has met a bad label since this was last asked.
  void report_bad_label(std::string_view verb) const;
  /// The most workspace that any of `calls` would take. They are checked and planned, but not run.
  std::size_t dry_run(const std::function<void()>& calls);

  /// Shards keep the budget that their ranks agreed on.
  void set_budget(std::optional<std::size_t> budget) { budget_ = budget; }

  /// For tests, in place of the device's own or none. All ranks must do the same.
  void set_epilogue(std::unique_ptr<EpilogueGemm> epilogue);
  /// Waits, and tells how many blocks had exponentials that were out of range.
  std::int64_t blocks_made_again() const;
  std::string description() const;

  Backend& backend() { return *backend_; }
  Gemm& gemm() { return *gemm_; }
  Workspace& workspace() { return workspace_; }

 private:
  const Plan& plan(const Request& request, const Checker& checker, const Planner& planner);
  void queue(std::string_view verb, Call& call, Planner::Parts parts) const;

  SharedState* state() const { return static_cast<SharedState*>(state_.get()); }

  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Gemm> gemm_;
  std::unique_ptr<EpilogueGemm> epilogue_;
  std::shared_ptr<void> state_;
  Workspace workspace_;
  std::optional<Ranks> ranks_;
  std::optional<Agreement> agreement_;  ///< with `check_calls`
  std::optional<std::size_t> budget_;
  Plan plans_[3];                             ///< each verb's latest
  std::optional<std::size_t> dry_run_bytes_;  ///< set during `dry_run`
};

}  // namespace kloss::detail
