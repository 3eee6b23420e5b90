// What a block of a linear source's logits is stored as, between its GEMM and the gradient's GEMMs.
#pragma once

#include "linear/layer_gradient.hpp"

namespace kloss::detail {

/// One block's turn in one pass.
struct Step {
  const Block& whole;
  const RowGroup& rows;
  Range columns;
  BlockPlace place;
  bool is_stored;  ///< the pass before left this block in memory
};

class StoredForm {
 public:
  explicit StoredForm(const HeadSetup& setup) : setup_(setup) {}
  virtual ~StoredForm() = default;

  /// Runs first in each group.
  virtual void start(const Block& whole, const RowGroup& rows) const = 0;
  /// Whether `gradient` also runs the rounds, as a single read does. `round` is then not called.
  virtual bool reduces_with_gradient(const Block& /*whole*/) const { return false; }
  /// Merges the block into its rows' statistics.
  virtual void round(const Step& /*step*/, Pass::Kind /*kind*/) const {}
  /// Turns the block into its gradient.
  virtual GradientValues gradient(const Step& step, bool entropy_gradient) const = 0;

  /// The spec of the statistics that `gradient` leaves.
  virtual LossSpec statistics_spec() const { return setup_.shape.spec; }
  const GradientMemory& gradient_memory() const { return memory_; }

 protected:
  const Backend& backend() const { return setup_.resources.backend; }

  /// Takes the GradientMemory so that it overlaps memory that is unused while the gradient's GEMMs
  /// run. `later` is a copy of `arena` from before that memory was taken. If `shares_rows` is
  /// false, only the scratch overlaps it.
  void take_gradient_memory(Arena& arena, Arena later, Type block_type, bool shares_rows = true) {
    memory_.scratch = setup_.take_scratch(later, block_type);
    if (!shares_rows) later.cover(arena);
    memory_.take_rows(setup_, later);
    arena.cover(later);
  }

  HeadSetup setup_;
  GradientMemory memory_;
};

// Each takes its memory from `arena`.
std::unique_ptr<StoredForm> make_logit_form(const HeadSetup& setup, Arena& arena);
std::unique_ptr<StoredForm> make_exponential_form(const HeadSetup& setup, Arena& arena);
std::unique_ptr<StoredForm> make_distance_form(const HeadSetup& setup, Arena& arena);

}  // namespace kloss::detail
