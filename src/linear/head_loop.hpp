#pragma once

#include "linear/stored/form.hpp"

namespace kloss::detail {

/// The one loop of a call with a linear source: over groups of rows, and in each over its rounds
/// and its gradient, a block of columns at a time. A StoredForm says what a block holds.
///
/// If a group's columns fit in one block, each logit is computed once. Otherwise each pass
/// recomputes all blocks but its first.
class HeadLoop {
 public:
  /// Takes its memory from `arena`.
  HeadLoop(const HeadSetup& setup, Arena& arena);

  /// Runs before `prepare`, and gives it the rows' order. `forward` saves them in that order too.
  void start(PrepareJob& prepare) const;
  void run(const Block& whole, const RowMemory& memory) const;

 private:
  void run_rounds(const Block& whole, const RowGroup& rows) const;
  void run_gradient(const Block& whole, const RowGroup& rows, bool after_rounds) const;

  HeadSetup setup_;
  RowLoop rows_;
  std::unique_ptr<const StoredForm> form_;
  std::optional<LayerGradient> layer_;
};

}  // namespace kloss::detail
