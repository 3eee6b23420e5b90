#pragma once

#include <memory>
#include <string_view>

#include "api/call.hpp"
#include "api/workspace.hpp"
#include "kloss/context.hpp"
#include "sweep/arena.hpp"

namespace kloss::detail {

/// The inside of a Context: it checks a request, lays out its memory and queues its kernels.
class Engine {
 public:
  explicit Engine(std::unique_ptr<Backend> backend);

  static Engine& of(const Context& context);

  void run(const Request& request);
  void rescale(const Output& gradient, const Factor& factor) const;
  /// Waits, and throws if a call has met a bad label since this was last asked.
  void report_bad_label(std::string_view verb) const;

  const Backend& backend() const { return *backend_; }
  std::size_t allocated_bytes() const { return sizeof(SharedState) + workspace_.allocated_bytes(); }

 private:
  SharedState* state() const { return static_cast<SharedState*>(state_.get()); }
  RowMemory take_row_memory(const Call& call, Arena& arena) const;

  std::unique_ptr<Backend> backend_;
  std::shared_ptr<void> state_;
  Workspace workspace_;
};

}  // namespace kloss::detail
