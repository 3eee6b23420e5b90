// What a block of a linear source's logits is stored as, between its GEMM and the gradient's GEMMs.
#pragma once

#include "linear/blocks.hpp"
#include "linear/layer_gradient.hpp"

namespace kloss::detail {

/// What the parts of a HeadLoop are built from.
struct HeadSetup {
  Resources resources;
  const LinearCall& call;
  ChosenSteps chosen;
  Block shape;  ///< has the call's rows, and at least its columns
  Work work;
  Blocking blocking;

  bool has_whole_rows() const { return blocking.columns >= shape.columns; }

  /// The floats that LayerGradient needs for one group's hidden gradient.
  std::int64_t group_sum_count() const {
    const bool needed = work.gradient && LayerGradient::sums_by_group(resources, call);
    return needed ? blocking.rows * call.student->features : 0;
  }
};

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

  /// Memory for LayerGradient. A form may use it too, while LayerGradient does not.
  float* group_sums() const { return group_sums_; }
  std::span<char> scratch() const { return scratch_; }

 protected:
  const Backend& backend() const { return setup_.resources.backend; }

  HeadSetup setup_;
  float* group_sums_ = nullptr;
  std::span<char> scratch_;
};

// Each takes its memory from `arena`.
std::unique_ptr<StoredForm> make_logit_form(const HeadSetup& setup, Arena& arena);
std::unique_ptr<StoredForm> make_exponential_form(const HeadSetup& setup, Arena& arena);
std::unique_ptr<StoredForm> make_distance_form(const HeadSetup& setup, Arena& arena);

}  // namespace kloss::detail
