#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "api/agreement.hpp"
#include "api/call.hpp"
#include "api/workspace.hpp"
#include "kloss/context.hpp"
#include "sweep/sweeper.hpp"

namespace kloss::detail {

/// The inside of a Context: it checks a request, lays out its memory and queues its kernels.
class Engine {
 public:
  Engine(std::unique_ptr<Backend> backend, const ContextOptions& options);

  static Engine& of(const Context& context);

  void run(const Request& request);
  void rescale(const Output& gradient, const Factor& factor) const;
  /// Waits, and throws if a call has met a bad label since this was last asked.
  void report_bad_label(std::string_view verb) const;

  const Backend& backend() const { return *backend_; }
  std::size_t allocated_bytes() const { return sizeof(SharedState) + workspace_.allocated_bytes(); }

 private:
  /// A call that has been checked and has its memory. Nothing is written until it runs.
  struct Ready {
    Call call;
    RowMemory rows;
    Sweeper sweeper;
  };

  Ready prepare(const Request& request);
  /// `prepare`, but if any rank fails, or the ranks' requests differ, all throw.
  Ready prepare_together(const Request& request);
  Ready lay_out(const Call& call, Arena& arena) const;
  void queue(Ready& ready) const;

  SharedState* state() const { return static_cast<SharedState*>(state_.get()); }
  const Ranks* ranks() const { return agreement_ ? &agreement_->ranks() : nullptr; }

  std::unique_ptr<Backend> backend_;
  std::shared_ptr<void> state_;
  Workspace workspace_;
  std::optional<Agreement> agreement_;
};

}  // namespace kloss::detail
