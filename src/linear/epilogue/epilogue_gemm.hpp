// A GEMM whose logits go from the accumulators straight into the terms, and never reach memory.
#pragma once

#include <memory>

#include "backend/backend.hpp"
#include "rows/row_memory.hpp"
#include "sweep/pass.hpp"

namespace kloss::detail {

/// Each tile of this many columns gives one part of its rows' statistics.
inline constexpr int epilogue_tile_columns = 192;

/// The bfloat16 operands of a block of logits, with rows on 16-byte boundaries.
struct LayerBlock {
  Matrix hidden;
  Matrix weight;
  Matrix bias;  ///< absent if null
  int features;
};

/// One pass over a block without a dense teacher. What it stores goes to the block's `gradient`, in
/// bfloat16. Rows start on 16-byte boundaries, and may be overwritten up to the next boundary.
struct EpilogueProduct {
  LayerBlock layer;
  bool round_logits;
  Block block;
  Pass pass;  ///< `first_round` or `gradient`
  /// If given, the first round also stores the exponentials. Then `pass.words` may be null.
  const float* references = nullptr;
  /// If these are given, the gradient pass runs only if the state says `out_of_range`. It then sets
  /// the factors to 1, and counts the block as recomputed.
  SharedState* state = nullptr;
  float* factors = nullptr;
  /// If given, the first round also stores the logits here, in float32, with rows as above.
  Matrix logits{};

  KLOSS_INLINE bool stores() const { return pass.kind == Pass::gradient || references != nullptr; }
};

class EpilogueGemm {
 public:
  virtual ~EpilogueGemm() = default;

  virtual const char* name() const = 0;
  /// The block is not empty.
  virtual void run(const EpilogueProduct& product) const = 0;
};

/// Null unless the build and the device have one.
std::unique_ptr<EpilogueGemm> make_epilogue_gemm(const Backend& backend);
bool has_epilogue_gemm(int device);

/// Defined if the build has CUTLASS. Null unless the device is a Hopper.
std::unique_ptr<EpilogueGemm> make_hopper_gemm(int device, void* stream, int multiprocessors);

}  // namespace kloss::detail
