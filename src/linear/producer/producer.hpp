// A producer computes a bfloat16 layer's logits a tile at a time, and turns each tile at once into
// statistics and 16-bit values. The logits themselves are never stored as a block.
#pragma once

#include <memory>
#include <span>

#include "backend/backend.hpp"
#include "linear/layer_block.hpp"
#include "rows/row_memory.hpp"
#include "sweep/pass.hpp"

namespace kloss::detail {

/// One pass of a producer over a block. The block's spec has no dense teacher. What is stored goes
/// to the block's `gradient`. Rows start on 16-byte boundaries, and may be overwritten up to the
/// next boundary.
struct Production {
  LayerBlock layer;
  Block block;
  /// `first_round`, whose `words` may be null if something is stored; or `gradient`.
  Pass pass;
  /// If given, the first round also stores exponentials (terms/exponentials.hpp).
  const float* references = nullptr;
  /// If given, the first round also stores float16 distances from these origins, and writes them.
  RunOrigins origins{};
  /// If given, the first round also stores the logits here, in float32.
  Matrix logits{};

  // The rest is for a fused producer.

  /// If these are given, the gradient pass runs only if the state says `out_of_range`. It then sets
  /// the factors to 1, and counts the block.
  SharedState* state = nullptr;
  float* factors = nullptr;
  /// For an argmax: each row's highest logit in some earlier tile, or NaN. A tile whose maximum is
  /// lower skips the search.
  float* argmax_bounds = nullptr;

  KLOSS_INLINE bool stores() const {
    return pass.kind == Pass::gradient || references != nullptr || origins.values != nullptr;
  }
};

/// How a producer cuts blocks up to some size.
struct Tiling {
  int columns;                    ///< each tile gives one part of its rows' statistics
  int most_tiles;                 ///< in a block
  int run_columns;                ///< that share one of RunOrigins's values
  std::size_t scratch_bytes = 0;  ///< that `run` needs
};

class Producer {
 public:
  virtual ~Producer() = default;

  virtual const char* name() const = 0;
  /// Whether the terms run inside the GEMM. Only such a GEMM can be told by the device not to run.
  virtual bool is_fused() const = 0;
  /// A Gemm that reads the count of live rows on the device, or null if this producer has none.
  virtual const Gemm* counted_gemm() const { return nullptr; }
  virtual Tiling tiling(const LayerBlock& layer, std::int64_t rows, std::int64_t columns) const = 0;
  /// The block is not empty.
  virtual void run(const Production& production, const Tiling& tiling,
                   std::span<char> scratch) const = 0;
};

class SweepKernels;

/// The vendor's GEMM, and then a Kokkos kernel. `kernels` must run in teams.
std::unique_ptr<Producer> make_portable_producer(const Backend& backend, const Gemm& gemm,
                                                 const SweepKernels& kernels);
/// The device's own producer, or null if this build has none for it.
std::unique_ptr<Producer> make_fused_producer(const Backend& backend);
/// Defined if the build has CUTLASS. Null unless the device is a Hopper.
std::unique_ptr<Producer> make_hopper_producer(const Backend& backend);

}  // namespace kloss::detail
