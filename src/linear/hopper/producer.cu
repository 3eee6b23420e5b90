// The fused producer for Hopper. CUTLASS multiplies and stores; in between, epilogue.hpp
// sees the accumulators. This file needs sm_90a, and no Kokkos.

// These come before CUTLASS, which turns some warnings that they raise into errors.
// clang-format off
#include "linear/gemm/gemm.hpp"
#include "linear/hopper/epilogue.hpp"
#include "linear/hopper/scheduler.hpp"
// clang-format on

namespace kloss::detail {
namespace {

using Tile = cute::Shape<cute::Int<hopper_tile_rows>, cute::Int<hopper_tile_columns>, cute::_64>;
constexpr int alignment = wide_bytes / sizeof(Element);

/// Storing each such part of a tile costs two barriers. Wider parts are no faster.
using StoreTile = cute::Shape<cute::_64, cute::_64>;

/// Rounds the accumulators and stores them.
template <class Stored>
using StoreAs = typename cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster, StoreTile, float, float,
    void, cutlass::layout::RowMajor, alignment, Stored, cutlass::layout::RowMajor, alignment,
    cutlass::epilogue::TmaWarpSpecialized,
    cutlass::epilogue::fusion::Sm90EVT<cutlass::epilogue::fusion::Sm90AccFetch>>::CollectiveOp;

using Multiply = cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Element, cutlass::layout::RowMajor,
    alignment, Element, cutlass::layout::ColumnMajor, alignment, float, Tile, Cluster,
    cutlass::gemm::collective::StageCountAutoCarveout<sizeof(StoreAs<Element>::SharedStorage)>,
    cutlass::gemm::KernelTmaWarpSpecializedPingpong>::CollectiveOp;

/// CUTLASS's kernel reads this type only to estimate its accumulators' registers. Told `double`, it
/// moves more registers from the loading warps to the computing warps, where the terms need them.
struct Mainloop : Multiply {
  using ElementAccumulator = double;
};

// An epilogue has one warp for each scheduler, so nothing hides a branch's latency. These variants
// remove the branches from the common objectives.
using Plain = Variant<float, feature::linear | feature::no_teacher>;
using WithArgmax = Variant<float, feature::linear | feature::no_teacher | feature::argmax>;
using WithEntropy = Variant<float, feature::linear | feature::no_teacher | feature::entropy>;
using WithBoth =
    Variant<float, feature::linear | feature::no_teacher | feature::entropy | feature::argmax>;
using Capped = Variant<float, feature::capped | feature::no_teacher>;
using Storing = Variant<float, feature::linear | feature::no_teacher | feature::storing>;
using Chosen = Variant<float, feature::common_chosen>;
using Uncapped = Variant<float, feature::common_labels | feature::argmax | feature::rare>;
using General = Variant<float, (feature::any_labels & ~feature::softening) | feature::storing>;

static_assert(cluster_size * hopper_tile_rows <= LiveRows::granule);

template <class Variant, Leaves kLeaves, class Store>
class Epilogue : public Store {
 public:
  struct Arguments : Store::Arguments {
    Production production;
  };
  struct Params : Store::Params {
    Production production;
  };

  template <class Shape>
  static Params to_underlying_arguments(const Shape& shape, const Arguments& arguments,
                                        void* workspace) {
    return {Store::to_underlying_arguments(shape, arguments, workspace), arguments.production};
  }

  __device__ Epilogue(const Params& params, typename Store::TensorStorage& shared)
      : Store(params, shared), production_(params.production) {}

  __device__ __forceinline__ auto store(auto loads, auto load_state, auto stores, auto store_state,
                                        auto shape, Tile tile, auto place, auto accumulators,
                                        auto mma, int thread, auto& shared) {
    Block block = Variant::narrow(production_.block);
    // Fix these options, so that the compiler drops their branches. Setting `entropy` or `argmax`
    // to true is safe only because `run` lists the variants without them first.
    block.spec.student.shares_reciprocals = false;
    if constexpr (Variant::is_minimal) {
      block.spec.entropy = Variant::serves(feature::entropy);
      block.spec.argmax = Variant::serves(feature::argmax);
    }
    apply_terms<Variant, kLeaves>(production_, block,
                                  Fragment<decltype(accumulators)>{accumulators, thread},
                                  cute::get<0>(place) * hopper_tile_rows, cute::get<1>(place));
    if (!production_.stores()) return cute::make_tuple(load_state, store_state);
    return Store::store(loads, load_state, stores, store_state, shape, tile, place, accumulators,
                        mma, thread, shared);
  }

 private:
  const Production& production_;
};

template <class Variant, Leaves kLeaves, class Stored = Element>
using Kernel = WalkingKernel<Mainloop, Epilogue<Variant, kLeaves, StoreAs<Stored>>>;

template <class Cutlass>
__global__ __launch_bounds__(Cutlass::MaxThreadsPerBlock,
                             1) void epilogue_gemm(const __grid_constant__
                                                   typename Cutlass::Params params) {
  extern __shared__ __align__(128) char shared[];
  const SharedState* const state = params.epilogue.production.state;
  if ((state == nullptr || state->out_of_range) && has_work(params)) Cutlass()(params, shared);
}

class HopperProducer final : public Producer {
 public:
  explicit HopperProducer(const Backend& backend)
      : stream_{static_cast<cudaStream_t>(backend.stream()), backend.limits().multiprocessors},
        gemm_(make_hopper_gemm(backend)) {}

  const char* name() const override { return "epilogue GEMM by CUTLASS"; }
  bool is_fused() const override { return true; }
  const Gemm* counted_gemm() const override { return gemm_.get(); }

  Tiling tiling(const LayerBlock& /*layer*/, std::int64_t /*rows*/,
                std::int64_t columns) const override {
    const auto tiles = static_cast<int>(divide_up(columns, hopper_tile_columns));
    return {hopper_tile_columns, tiles, hopper_tile_columns};
  }

  void run(const Production& production, const Tiling& /*tiling*/,
           std::span<char> /*scratch*/) const override {
    if (production.pass.kind == Pass::gradient) {
      launch<Kernel<General, Leaves::gradient>>(production);
    } else if (production.origins.values == nullptr) {
      launch_first<Leaves::exponentials, Element, Plain, WithArgmax, WithEntropy, WithBoth, Capped,
                   Uncapped, Storing, Chosen, General>(production);
    } else if (production.pass.words == nullptr) {
      launch<Kernel<Plain, Leaves::distances, cutlass::half_t>>(production);
    } else {
      launch_first<Leaves::distances_after_statistics, cutlass::half_t, Plain, General>(production);
    }
  }

 private:
  /// Launches the first of `Variants` that serves the block.
  template <Leaves kLeaves, class Stored, class... Variants>
  void launch_first(const Production& production) const {
    const unsigned needed =
        features_of(production.block) | (production.logits.data != nullptr ? feature::storing : 0);
    const bool launched = ((Variants::serves(needed) &&
                            (launch<Kernel<Variants, kLeaves, Stored>>(production), true)) ||
                           ...);
    if (!launched) unreachable();
  }

  template <class Cutlass>
  void launch(const Production& production) const {
    const LayerBlock& layer = production.layer;
    const Block& block = production.block;
    // Even if nothing is stored, CUTLASS needs a valid description of a target.
    const Matrix target = production.stores()
                              ? block.gradient
                              : Matrix{layer.hidden.data, round_up(block.columns, alignment)};
    stream_.launch<Cutlass>(
        epilogue_gemm<Cutlass>,
        {static_cast<int>(block.rows), block.columns, layer.features, layer.live, false,
         cached_band},
        {static_cast<const Element*>(layer.hidden.data), row_major(layer.hidden.pitch),
         static_cast<const Element*>(layer.weight.data), row_major(layer.weight.pitch)},
        {{{},
          nullptr,
          {},
          static_cast<typename Cutlass::ElementD*>(target.data),
          row_major(target.pitch)},
         production});
  }

  HopperStream stream_;
  std::unique_ptr<Gemm> gemm_;
};

}  // namespace

std::unique_ptr<Producer> make_hopper_producer(const Backend& backend) {
  int major = 0;
  check_cuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, backend.device()),
             "cudaDeviceGetAttribute");
  if (major != 9 || backend.limits().multiprocessors < cluster_size) return nullptr;
  return std::make_unique<HopperProducer>(backend);
}

}  // namespace kloss::detail
