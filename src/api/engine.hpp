#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include "api/agreement.hpp"
#include "api/call_layout.hpp"
#include "api/workspace.hpp"
#include "kloss/context.hpp"

namespace kloss::detail {

/// The inside of a Context: it checks a request, finds it memory and queues its kernels.
class Engine {
 public:
  Engine(const std::any& space, const char* name, const ContextOptions& options);

  static Engine& of(const Context& context);

  void run(const Request& request);
  void rescale(const Output& gradient, const Factor& factor) const;
  /// Waits, and throws if a call has met a bad label since this was last asked.
  void report_bad_label(std::string_view verb) const;
  /// The most workspace that any of `calls` would take. They are checked, but not run.
  std::size_t rehearse(const std::function<void()>& calls);

  /// Shards keep the budget that their ranks agreed on.
  void set_budget(std::optional<std::size_t> budget) { budget_ = budget; }

  const Backend& backend() const { return *backend_; }
  Workspace& workspace() { return workspace_; }

 private:
  /// A call that has been checked and has its memory. Nothing is written until it runs.
  struct Ready {
    Call call;
    CallLayout::Parts parts;
  };

  Call check(const Request& request) const;
  CallLayout lay_out(std::string_view verb, const Call& call) const;
  Ready prepare(const Request& request);
  /// `prepare`, but if any rank fails, or the ranks' requests differ, all throw.
  Ready prepare_together(const Request& request);
  void queue(std::string_view verb, Ready& ready) const;

  SharedState* state() const { return static_cast<SharedState*>(state_.get()); }
  const Ranks* ranks() const { return agreement_ ? &agreement_->ranks() : nullptr; }

  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Gemm> gemm_;
  std::shared_ptr<void> state_;
  Workspace workspace_;
  std::optional<std::size_t> budget_;
  std::optional<Agreement> agreement_;
  std::optional<std::size_t> rehearsed_bytes_;  ///< set during `rehearse`
};

}  // namespace kloss::detail
