// The epilogue GEMM on Hopper. CUTLASS multiplies and stores; in between, the terms see each row of
// the accumulators. This file needs sm_90a, and no Kokkos.

// These come before CUTLASS, which turns some warnings that they raise into errors.
// clang-format off
#include "linear/epilogue/tile_terms.hpp"
#include "sweep/variant.hpp"
// clang-format on

#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "backend/cuda/status.hpp"

namespace kloss::detail {
namespace {

// Two warp groups take turns on tiles of their own, so one's epilogue hides behind the other's
// multiplying. This is the largest such tile whose accumulators leave registers for the terms.
constexpr int tile_rows = 128;
using Tile = cute::Shape<cute::Int<tile_rows>, cute::Int<epilogue_tile_columns>, cute::_64>;
/// Two tiles of rows share each load of the weight.
constexpr int cluster_size = 2;
using Cluster = cute::Shape<cute::Int<cluster_size>, cute::_1, cute::_1>;
using Element = cutlass::bfloat16_t;
constexpr int alignment = wide_bytes / sizeof(Element);

/// Storing each such part of a tile costs two barriers. Wider parts are no faster.
using StoreTile = cute::Shape<cute::_64, cute::_64>;

/// Rounds the accumulators and stores them.
using Store = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster, StoreTile, float, float,
    void, cutlass::layout::RowMajor, alignment, Element, cutlass::layout::RowMajor, alignment,
    cutlass::epilogue::TmaWarpSpecialized,
    cutlass::epilogue::fusion::Sm90EVT<cutlass::epilogue::fusion::Sm90AccFetch>>::CollectiveOp;

using Multiply = cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Element, cutlass::layout::RowMajor,
    alignment, Element, cutlass::layout::ColumnMajor, alignment, float, Tile, Cluster,
    cutlass::gemm::collective::StageCountAutoCarveout<sizeof(Store::SharedStorage)>,
    cutlass::gemm::KernelTmaWarpSpecializedPingpong>::CollectiveOp;

/// CUTLASS's kernel reads this type only to estimate its accumulators' registers. Told `double`, it
/// moves more registers from the loading warps to the computing warps, where the terms need them.
struct Mainloop : Multiply {
  using ElementAccumulator = double;
};

/// A predicated store. The compiler would emit a branch, and recompute the address inside it.
__device__ __forceinline__ void store_if(bool wanted, float2* target, float2 values) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3};}" ::"r"(
                   int{wanted}),
               "l"(target), "f"(values.x), "f"(values.y));
}

/// One thread's share of a tile's accumulators, as wgmma lays them out. Four adjacent threads share
/// four rows, and of every 8 columns each holds 2.
template <class Accumulators>
struct Fragment {
  static constexpr int rows = 4;
  static constexpr int sharing = 4;
  static constexpr int groups = epilogue_tile_columns / 8;
  /// A chunk has one column from each of several groups.
  using Lanes = Pack<float, 6, 8>;
  static constexpr int chunks = 2 * groups / Lanes::parts;

  Accumulators& values;
  int thread;

  __device__ int row(int r) const {
    return thread / 32 * 16 + thread % 32 / sharing + r % 2 * 8 + r / 2 * 64;
  }
  __device__ int column(int chunk, int lane = 0) const {
    return (chunk / 2 * Lanes::parts + lane) * 8 + thread % sharing * 2 + chunk % 2;
  }
  __device__ float& at(int r, int chunk, int lane) const {
    return values((r / 2 * groups + chunk / 2 * Lanes::parts + lane) * 4 + r % 2 * 2 + chunk % 2);
  }

  __device__ bool holds(int column) const { return column % 8 / 2 == thread % sharing; }

  /// Writes the tile's first rows and columns, the latter up to a multiple of 8.
  __device__ __forceinline__ void write(float* tile, std::int64_t pitch, int row_count,
                                        int column_count) const {
    KLOSS_UNROLL
    for (int r = 0; r < rows; ++r) {
      auto* const target = reinterpret_cast<float2*>(tile + row(r) * pitch + column(0));
      const int end = row(r) < row_count ? column_count : 0;
      KLOSS_UNROLL
      for (int group = 0; group < groups; ++group) {
        const int chunk = group / Lanes::parts * 2;
        const int lane = group % Lanes::parts;
        store_if(group * 8 < end, target + group * 4, {at(r, chunk, lane), at(r, chunk + 1, lane)});
      }
    }
  }

  /// Moves each row's values up by one, and gives the last row those of `last`.
  __device__ __forceinline__ void rotate(const Chunk<Lanes> (&last)[chunks]) const {
    KLOSS_UNROLL
    for (int i = 0; i < chunks * Lanes::parts; ++i) {
      const int chunk = i / Lanes::parts;
      const int lane = i % Lanes::parts;
      KLOSS_UNROLL
      for (int r = 1; r < rows; ++r) at(r - 1, chunk, lane) = at(r, chunk, lane);
      at(rows - 1, chunk, lane) = last[chunk].student.part[lane];
    }
  }

  /// `change(column)` gives the function that replaces each of that column's logits.
  template <class Change>
  __device__ __forceinline__ void for_each_column(Change change) const {
    KLOSS_UNROLL
    for (int i = 0; i < chunks * Lanes::parts; ++i) {
      const int chunk = i / Lanes::parts;
      const int lane = i % Lanes::parts;
      const auto of_column = change(column(chunk, lane));
      KLOSS_UNROLL
      for (int r = 0; r < rows; ++r) at(r, chunk, lane) = of_column(at(r, chunk, lane));
    }
  }
};

// An epilogue has one warp for each scheduler, so nothing hides a branch's latency. These variants
// remove the branches from the common objectives.
using Plain = Variant<float, feature::linear | feature::no_teacher>;
using WithEntropy = Variant<float, feature::linear | feature::no_teacher | feature::entropy>;
using Capped = Variant<float, feature::capped | feature::no_teacher>;
using Storing = Variant<float, feature::linear | feature::no_teacher | feature::storing>;
using Chosen = Variant<float, feature::common_chosen>;
using Uncapped = Variant<float, feature::common_labels | feature::rare>;
using General = Variant<float, (feature::any_labels & ~feature::softening) | feature::storing>;

template <class Variant, Pass::Kind kKind, class Store>
class Epilogue : public Store {
 public:
  struct Arguments : Store::Arguments {
    EpilogueProduct product;
  };
  struct Params : Store::Params {
    EpilogueProduct product;
  };

  template <class Shape>
  static Params to_underlying_arguments(const Shape& shape, const Arguments& arguments,
                                        void* workspace) {
    return {Store::to_underlying_arguments(shape, arguments, workspace), arguments.product};
  }

  __device__ Epilogue(const Params& params, typename Store::TensorStorage& shared)
      : Store(params, shared), product_(params.product) {}

  __device__ __forceinline__ auto store(auto loads, auto load_state, auto stores, auto store_state,
                                        auto shape, Tile tile, auto place, auto accumulators,
                                        auto mma, int thread, auto& shared) {
    apply_terms(Fragment<decltype(accumulators)>{accumulators, thread},
                cute::get<0>(place) * tile_rows, cute::get<1>(place));
    if (!product_.stores()) return cute::make_tuple(load_state, store_state);
    return Store::store(loads, load_state, stores, store_state, shape, tile, place, accumulators,
                        mma, thread, shared);
  }

 private:
  template <class Share>
  __device__ __forceinline__ void apply_terms(const Share& share, int first_row, int tile) const {
    using Lanes = typename Share::Lanes;
    constexpr int kUnroll = Variant::is_minimal ? Share::rows : 1;
    Block block = Variant::narrow(product_.block);
    // Each of these constants removes a branch from every chunk.
    block.spec.student.shares_reciprocals = false;
    if constexpr (std::is_same_v<Variant, WithEntropy>) block.spec.entropy = true;
    const int first = tile * epilogue_tile_columns;
    // A cluster may reach past the last tile.
    if (first >= block.columns) return;
    int labels[Share::rows];
    float references[Share::rows];
    KLOSS_UNROLL
    for (int r = 0; r < Share::rows; ++r) {
      const int row = first_row + share.row(r);
      labels[r] = row < block.rows ? block.tasks[row].label.column : ignored_row;
      references[r] =
          row < block.rows && product_.references != nullptr ? product_.references[row] : 0;
    }
    // Each of the threads that share four rows searches one row's chosen columns.
    const TileEntry found =
        kKind == Pass::first_round
            ? TileEntry::find(block, first_row + share.row(share.thread % Share::sharing), tile)
            : TileEntry{};
    finish_logits(share, first, block.columns - first);
    if (const Matrix& logits = product_.logits;
        Variant::serves(feature::storing) && kKind == Pass::first_round && logits.data != nullptr) {
      share.write(static_cast<float*>(logits.data) + first_row * logits.pitch + first, logits.pitch,
                  static_cast<int>(block.rows - first_row), block.columns - first);
    }

    const bool leads = share.thread % Share::sharing == 0;
    // `rotate` moves each row in turn into the first row's registers, so the loop need not be
    // unrolled. Unrolled, all but the minimal variants would outgrow the instruction cache.
    KLOSS_UNROLL_BY_TEMPLATE_ARGUMENT
    for (int r = 0; r < Share::rows; ++r) {
      const int row = first_row + share.row(r);
      Chunk<Lanes> chunks[Share::chunks];
      KLOSS_UNROLL
      for (int i = 0; i < Share::chunks; ++i) {
        const int column = first + share.column(i);
        // The limit of `width - 1` keeps Chunk::whole() false, since these columns are not
        // adjacent. It masks no lane, because none lies at the very end of the span.
        chunks[i] = {Lanes::of([&](int lane) { return share.at(0, i, lane); }), 0,
                     block.first_column + column, 0, min(block.columns - column, Lanes::width - 1)};
      }
      if constexpr (kKind == Pass::gradient) {
        tile_gradient(product_, block, row, tile, labels[0], leads, chunks);
      } else {
        TileEntry chosen;
        if constexpr (Variant::serves(feature::chosen)) {
          chosen = {__shfl_sync(~0U, found.entry, r, Share::sharing),
                    __shfl_sync(~0U, found.column, r, Share::sharing)};
        }
        tile_statistics<Variant::is_minimal, Variant::needs_holes>(
            product_, block, row, tile, labels[0], references[0], chosen, leads, chunks,
            [&](int column) { return share.holds(column); },
            [&](Fields fields, Statistics<float>& sums) {
              for_each_field(
                  block.spec, fields,
                  [](auto join, auto& value) {
                    value = join(value, __shfl_xor_sync(~0U, value, 1));
                    value = join(value, __shfl_xor_sync(~0U, value, 2));
                  },
                  sums);
            });
      }
      share.rotate(chunks);
      KLOSS_UNROLL
      for (int next = 1; next < Share::rows; ++next) {
        labels[next - 1] = labels[next];
        references[next - 1] = references[next];
      }
    }
  }

  /// Adds the bias, rounds if that was asked for, and puts -inf past the tile's `columns`.
  template <class Share>
  __device__ __forceinline__ void finish_logits(const Share& share, int first, int columns) const {
    const Matrix& bias = product_.layer.bias;
    const auto add_bias = [&](const auto* values) {
      share.for_each_column([&](int column) {
        const float term = widen(values[first + min(column, columns - 1)]);
        return [=](float logit) { return logit + term; };
      });
    };
    if (bias.data != nullptr && bias.type == Type::float32)
      add_bias(static_cast<const float*>(bias.data));
    if (bias.data != nullptr && bias.type != Type::float32)
      add_bias(static_cast<const bfloat16*>(bias.data));
    if (product_.round_logits) {
      keep_branch();
      share.for_each_column(
          [](int) { return [](float logit) { return widen(narrow<bfloat16>(logit)); }; });
    }
    if (columns < epilogue_tile_columns) {
      keep_branch();
      share.for_each_column([&](int column) {
        return [=](float logit) { return column < columns ? logit : -infinity; };
      });
    }
  }

  const EpilogueProduct& product_;
};

template <class Variant, Pass::Kind kKind>
using Kernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop,
                                                    Epilogue<Variant, kKind, Store>>;

template <class Gemm>
__global__ __launch_bounds__(Gemm::MaxThreadsPerBlock,
                             1) void epilogue_gemm(const __grid_constant__
                                                   typename Gemm::Params params) {
  extern __shared__ __align__(128) char shared[];
  const SharedState* const state = params.epilogue.product.state;
  if (state == nullptr || state->out_of_range) Gemm()(params, shared);
}

class HopperGemm final : public EpilogueGemm {
 public:
  HopperGemm(int device, cudaStream_t stream, int multiprocessors)
      : hardware_{device, multiprocessors}, stream_(stream) {}

  const char* name() const override { return "CUTLASS"; }

  void run(const EpilogueProduct& product) const override {
    if (product.pass.kind == Pass::gradient)
      return launch<Kernel<General, Pass::gradient>>(product);
    first_round<Plain, WithEntropy, Capped, Uncapped, Storing, Chosen, General>(product);
  }

 private:
  template <class... Forms>
  void first_round(const EpilogueProduct& product) const {
    const unsigned needed =
        features_of(product.block) | (product.logits.data != nullptr ? feature::storing : 0);
    ((Forms::serves(needed) && (launch<Kernel<Forms, Pass::first_round>>(product), true)) || ...);
  }

  template <class Gemm>
  void launch(const EpilogueProduct& product) const {
    const auto& [hidden, weight, bias, features] = product.layer;
    const Block& block = product.block;
    const auto stride = [](std::int64_t pitch) {
      return cute::make_stride(pitch, cute::_1{}, std::int64_t{0});
    };
    // Even if nothing is stored, CUTLASS needs a valid description of a target.
    const Matrix target =
        product.stores() ? block.gradient : Matrix{hidden.data, round_up(block.columns, alignment)};
    typename Gemm::Arguments arguments{
        cutlass::gemm::GemmUniversalMode::kGemm,
        {static_cast<int>(block.rows), block.columns, features, 1},
        {static_cast<const Element*>(hidden.data), stride(hidden.pitch),
         static_cast<const Element*>(weight.data), stride(weight.pitch)},
        {{{}, nullptr, {}, static_cast<Element*>(target.data), stride(target.pitch)}, product},
        hardware_};
    // Tiles that run together then share few columns of the weight, and the hidden states stay
    // cached.
    arguments.scheduler.raster_order = decltype(arguments.scheduler.raster_order)::AlongM;
    const typename Gemm::Params params = Gemm::to_underlying_arguments(arguments, nullptr);

    check_cuda(
        cudaFuncSetAttribute(epilogue_gemm<Gemm>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             Gemm::SharedStorageSize),
        "cudaFuncSetAttribute");
    cudaLaunchAttribute cluster{};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {cluster_size, 1, 1};
    const cudaLaunchConfig_t config{Gemm::get_grid_shape(params),
                                    Gemm::get_block_shape(),
                                    Gemm::SharedStorageSize,
                                    stream_,
                                    &cluster,
                                    1};
    check_cuda(cudaLaunchKernelEx(&config, epilogue_gemm<Gemm>, params),
               "the launch of the epilogue GEMM");
  }

  cutlass::KernelHardwareInfo hardware_;
  cudaStream_t stream_;
};

}  // namespace

std::unique_ptr<EpilogueGemm> make_hopper_gemm(int device, void* stream, int multiprocessors) {
  int major = 0;
  check_cuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device),
             "cudaDeviceGetAttribute");
  if (major != 9 || multiprocessors < cluster_size) return nullptr;
  return std::make_unique<HopperGemm>(device, static_cast<cudaStream_t>(stream), multiprocessors);
}

}  // namespace kloss::detail
