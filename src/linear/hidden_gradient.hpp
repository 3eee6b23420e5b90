#pragma once

#include "linear/row_loop.hpp"

namespace kloss::detail {

/// Where this rank's hidden gradient goes: to the caller's array, or first into a sum over shards.
class HiddenGradient {
 public:
  HiddenGradient(const Resources& resources, const LinearCall& call, std::int64_t rows,
                 Arena& arena)
      : backend_(resources.backend),
        communicator_(call.hidden_gradient && !call.partial_hidden ? resources.communicator
                                                                   : nullptr),
        sink_(call.hidden_gradient.value_or(Sink{})),
        rows_(rows),
        features_(call.student->features),
        sums_(arena.take<float>(communicator_ != nullptr ? rows * features_ : 0)) {}

  Rows target(const RowGroup& rows) const {
    return communicator_ != nullptr ? Rows{Matrix{sums_, features_}.from(rows.first)}
                                    : rows.of(sink_.matrix);
  }
  /// Whether the gradient is added to what `target` holds.
  bool accumulates() const { return communicator_ == nullptr && sink_.accumulate; }

  /// Follows the last rows. It uses the second queue, and so overlaps the weight's gradient.
  void start_sum() const {
    if (communicator_ != nullptr)
      communicator_->all_reduce(backend_.fork(), sums_, rows_ * features_);
  }

  void finish(const RowGroup& all) const {
    if (communicator_ == nullptr) return;
    backend_.join();
    launch(
        backend_,
        all.zeroing_ignored(
            {{{sums_, features_}}, all.of(sink_.matrix), rows_, features_, {}, sink_.accumulate}));
  }

 private:
  const Backend& backend_;
  Communicator* communicator_;  ///< null unless there is a sum over shards
  Sink sink_;
  std::int64_t rows_;
  std::int64_t features_;
  float* sums_;
};

}  // namespace kloss::detail
