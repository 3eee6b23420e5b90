#pragma once

#include "sweep/arena.hpp"
#include "sweep/backend.hpp"
#include "sweep/chosen_jobs.hpp"

namespace kloss::detail {

/// Orders the steps that a call with ids or a top-k adds around its sweeps. For any other call,
/// each does nothing. A sweep treats a chosen column as any other, and it is then overwritten.
class Chooser {
 public:
  /// A group has at most `group_rows` of the call's `rows`. `saved` is null, or the place of the
  /// chosen logits from `forward` to `backward`.
  Chooser(const Backend& backend, Communicator* communicator, const ChosenCall& call, Work work,
          std::int64_t rows, std::int64_t group_rows, float* saved, Arena& arena);

  /// Comes before `prepare`, which learns of bad ids from it.
  void start(Block& whole, PrepareJob& prepare) const;
  /// Comes last in `forward`, when no bad label can be reported any more.
  void save(std::int64_t rows) const;

  /// Whether the block's gradient cannot be made until `weigh` has run.
  bool delays_gradient(const Block& block) const;
  /// Whether the logits must be stored for `complete`.
  bool selects() const { return call_.top_count > 0; }

  bool has_ids() const { return call_.count > 0; }
  const Matrix& ids() const { return call_.ids; }

  /// Comes before a single read, whose teams need all of their row's set-aside columns.
  void anticipate(const Block& block) const;
  /// Takes the chosen logits from a stored block.
  void pick(const Block& block) const;
  /// Follows each block's first round, and its picks. After a group's last, it weighs.
  void complete(const Block& block, const RowMemory& rows, BlockPlace place,
                const Tiles& tiles = {}) const;
  /// Makes a group's outputs, and readies its gradient. It also serves rows that are left out.
  void weigh(const Block& block, const RowMemory& rows) const;
  /// Follows each block's gradient.
  void patch(const Block& block, const float* factors = nullptr) const;

 private:
  int ranks() const { return communicator_ != nullptr ? communicator_->size() : 1; }
  void exchange(const Block& block) const;

  const Backend& backend_;
  Communicator* communicator_;
  ChosenCall call_;
  Work work_;
  float* saved_;
  ChosenMemory memory_{};
  float* logits_ = nullptr;
  float* patches_ = nullptr;
  ListedColumns* listed_ = nullptr;
  SortKey* best_ = nullptr;
};

}  // namespace kloss::detail
