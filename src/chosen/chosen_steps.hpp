#pragma once

#include "backend/arena.hpp"
#include "backend/backend.hpp"
#include "chosen/chosen_call.hpp"
#include "chosen/team_sort.hpp"
#include "rows/merge.hpp"

namespace kloss::detail {

/// The first round of each run of `columns` columns, if a producer has computed those.
struct Tiles {
  Parts parts{};
  int columns = 0;
};

/// The kernels that a call with ids or a top-k adds around its sweeps, in the order of their use.
/// For any other call, each step does nothing. A sweep writes a chosen column's gradient as it does
/// any other's, and `scatter` then overwrites that.
class ChosenSteps {
 public:
  /// A group has at most `group_rows` of the call's `rows`. `saved` is null, or where the chosen
  /// logits are stored from `forward` to `backward`.
  ChosenSteps(const Backend& backend, Communicator* communicator, const ChosenCall& call, Work work,
              std::int64_t rows, std::int64_t group_rows, float* saved, Arena& arena);

  bool has_ids() const { return call_.count > 0; }
  int count() const { return call_.count; }
  bool restricts() const { return call_.restricts; }
  /// [a group's rows, count], for a reader other than `scatter`.
  const float* gradients() const { return gradients_; }
  const Matrix& ids() const { return call_.ids; }
  /// A top-k needs the logits to be stored.
  bool finds_top_k() const { return call_.top_count > 0; }
  /// Whether the block's gradient must wait for `compute_terms`, which rules out a single read.
  bool delays_gradient(const Block& block) const;

  /// Sorts the ids. It runs before `prepare`, which learns of bad ids from it.
  void start(Block& whole, PrepareJob& prepare) const;
  /// Runs before a single read, whose teams need all of their row's set-aside columns.
  void before_single_read(const Block& block) const;
  /// Copies the chosen logits out of a stored block.
  void gather(const Block& block) const;
  /// Replaces the sweep's first round if the call `restricts`, and follows `gather`.
  Parts restricted_round(const Block& block, std::uint32_t* words) const;
  /// Follows each block's first round and `gather`. After a group's last block, it also calls
  /// `compute_terms`.
  void after_first_round(const Block& block, const RowMemory& rows, BlockPlace place,
                         const Tiles& tiles = {}) const;
  /// Writes a group's outputs, those of skipped rows too, and computes its chosen columns'
  /// gradient.
  void compute_terms(const Block& block, const RowMemory& rows) const;
  /// With `among`, computes a group's gradient, once its factors are known.
  void differentiate(const Block& block, const RowMemory& rows) const;
  /// Follows each block's gradient. For `factors`, see ScatterJob.
  void scatter(const Block& block, const float* factors = nullptr) const;
  /// Runs last in `forward`, so that a call that is refused on the host leaves `saved` alone.
  void save(std::int64_t rows) const;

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
  float* gradients_ = nullptr;
  ListedColumns* listed_ = nullptr;
  SortKey* best_ = nullptr;
};

}  // namespace kloss::detail
