// Hopper's plain GEMMs, which read their number of tokens on the device. This file needs sm_90a,
// and no Kokkos.

// This comes before CUTLASS, which turns some warnings that it raises into errors.
// clang-format off
#include "linear/gemm/gemm.hpp"
#include "linear/hopper/scheduler.hpp"
// clang-format on

namespace kloss::detail {
namespace {

using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;
using Sm90 = cutlass::arch::Sm90;
using TensorOp = cutlass::arch::OpClassTensorOp;

template <class T>
constexpr int alignment = wide_bytes / sizeof(T);

template <class Left, class Right, class Tile, class Epilogue, class Schedule>
using Multiply = typename cutlass::gemm::collective::CollectiveBuilder<
    Sm90, TensorOp, Element, Left, alignment<Element>, Element, Right, alignment<Element>, float,
    Tile, Cluster,
    cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
    Schedule>::CollectiveOp;

template <class Cutlass>
__global__ __launch_bounds__(Cutlass::MaxThreadsPerBlock,
                             1) void counted_gemm(const __grid_constant__
                                                  typename Cutlass::Params params) {
  extern __shared__ __align__(128) char shared[];
  if (has_work(params)) Cutlass()(params, shared);
}

const Element* elements(const Operand& operand) {
  return static_cast<const Element*>(operand.matrix.data);
}

// The hidden gradient has few tiles and a long inner axis. So its tiles are the largest that fit,
// and its last wave is split.

using LongTile = cute::Shape<cute::_128, cute::_256, cute::_64>;
constexpr int spare_rows = cluster_size * cute::size<0>(LongTile{});
constexpr int spare_columns = cute::size<1>(LongTile{});
constexpr std::size_t spare_bytes = sizeof(float) * spare_rows * spare_columns;

/// Where a long product's float32 sums go.
struct LongSums {
  float* result;
  std::int64_t pitch;
  float* spares;
  bool accumulate;

  __device__ float* spare(int number) const { return spares + number * spare_rows * spare_columns; }
};

using NoStore = cutlass::epilogue::collective::CollectiveBuilder<
    Sm90, TensorOp, LongTile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float,
    float, void, RowMajor, 1, float, RowMajor, 1,
    cutlass::epilogue::NoSmemWarpSpecialized>::CollectiveOp;

/// Stores straight from the registers, which is slow but rare, and leaves all shared memory to the
/// operands.
class LongEpilogue : public NoStore {
 public:
  using Arguments = LongSums;
  struct Params : NoStore::Params {
    LongSums sums;
  };

  static Params to_underlying_arguments(const auto&, const LongSums& sums, void*) {
    return {{}, sums};
  }
  static std::size_t get_workspace_size(const auto&, const LongSums&) { return 0; }

  __device__ LongEpilogue(const Params& params, TensorStorage& shared)
      : NoStore(params, shared), sums_(params.sums) {}

  __device__ __forceinline__ auto store(auto, auto load_state, auto, auto store_state, auto shape,
                                        LongTile tile, auto place, auto accumulators, auto mma,
                                        int thread, auto&, int partial) {
    const int top = cute::get<0>(place) * cute::size<0>(tile);
    const int left = cute::get<1>(place) * cute::size<1>(tile);
    const bool is_spare = partial >= 0;
    float* const corner = is_spare ? sums_.spare(partial) + top % spare_rows * spare_columns
                                   : sums_.result + top * sums_.pitch + left;
    const std::int64_t pitch = is_spare ? spare_columns : sums_.pitch;
    const auto cells = mma.get_thread_slice(thread).partition_C(
        cute::make_identity_tensor(cute::take<0, 2>(tile)));
    KLOSS_UNROLL
    for (int i = 0; i < cute::size(accumulators); i += 2) {
      const int row = cute::get<0>(cells(i));
      const int column = cute::get<1>(cells(i));
      if (top + row >= cute::get<0>(shape) || left + column >= cute::get<1>(shape)) continue;
      auto* const pair = reinterpret_cast<float2*>(corner + row * pitch + column);
      const float2 former = sums_.accumulate && !is_spare ? *pair : float2{};
      *pair = {former.x + accumulators(i), former.y + accumulators(i + 1)};
    }
    return cute::make_tuple(load_state, store_state);
  }

 private:
  const LongSums& sums_;
};

using LongKernel = WalkingKernel<Multiply<RowMajor, RowMajor, LongTile, LongEpilogue,
                                          cutlass::gemm::KernelTmaWarpSpecializedCooperative>,
                                 LongEpilogue, true>;

/// Adds the spare tiles to the result, in order. Each thread takes four columns of one row.
constexpr int adding_rows = 4;
__global__ void add_spares(CountedShape shape, LongSums sums) {
  const TileWalk walk = shape.walk<LongTile, true>();
  const int tile = blockIdx.y;
  if (tile >= walk.split_tiles()) return;
  const int row = blockIdx.x * adding_rows + threadIdx.y;
  const int column = threadIdx.x * 4;
  const int result_row = walk.end_of(tile, 0).down * spare_rows + row;
  const int result_column = walk.end_of(tile, 0).across * spare_columns + column;
  if (result_row >= shape.rows || result_column >= shape.columns) return;
  float* const target = sums.result + result_row * sums.pitch + result_column;
  auto total = unpack(load_wide<float, 4>(target));
  for (int end = 0; end < walk.ends(); ++end) {
    const float* const spare = sums.spare(walk.end_of(tile, end).partial);
    total = total + unpack(load_wide<float, 4>(spare + row * spare_columns + column));
  }
  keep_wide(target, pack<float>(total));
}

// The logits and the weight's gradient have many tiles and a short inner axis. So two warp groups
// take turns, and one stores its tile while the other multiplies.

using ShortTile = cute::Shape<cute::_128, cute::_192, cute::_64>;

template <class Result, class Layout>
using ShortEpilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
    Sm90, TensorOp, ShortTile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float,
    float, Result, Layout, alignment<Result>, Result, Layout, alignment<Result>,
    cutlass::epilogue::TmaWarpSpecialized>::CollectiveOp;

/// The kernel in which warp groups take turns learns the inner extent from its operands' shapes.
template <class Base>
struct CountedOperands : Base {
  struct Arguments : Base::Arguments {
    CountedShape shape;
  };
  struct Params : Base::Params {
    CountedShape shape;
  };

  static Params to_underlying_arguments(const auto& shape, const Arguments& given, void* memory) {
    return {Base::to_underlying_arguments(shape, given, memory), given.shape};
  }

  __device__ auto load_init(auto shape, const Params& params) const {
    cute::get<2>(shape) = params.shape.live_inner();
    return Base::load_init(shape, params);
  }
};

template <class Left, class Right, class Result, class Layout>
using ShortKernel =
    WalkingKernel<CountedOperands<Multiply<Left, Right, ShortTile, ShortEpilogue<Result, Layout>,
                                           cutlass::gemm::KernelTmaWarpSpecializedPingpong>>,
                  ShortEpilogue<Result, Layout>>;

/// Bands of 1 to 16 are within a few percent, and this one is the best.
constexpr int long_band = 4;

class HopperGemm final : public Gemm {
 public:
  explicit HopperGemm(const Backend& backend)
      : Gemm(backend),
        stream_{static_cast<cudaStream_t>(backend.stream()), backend.limits().multiprocessors} {}

  std::size_t scratch_bytes(std::size_t block_bytes) const override {
    return std::min<std::size_t>(block_bytes / 8 / spare_bytes, stream_.clusters()) * spare_bytes;
  }

  int least_rows() const override { return alignment<Element>; }

 private:
  void multiply(const Product& product, std::span<char> scratch) const override {
    if (!product.left.transposed && !product.right.transposed)
      return multiply_long(product, scratch);
    product.result.type == Type::float32 ? multiply_short<float>(product)
                                         : multiply_short<Element>(product);
  }

  void multiply_long(const Product& product, std::span<char> scratch) const {
    const CountedShape shape{static_cast<int>(product.rows),
                             static_cast<int>(product.columns),
                             static_cast<int>(product.inner),
                             product.tokens,
                             false,
                             long_band,
                             static_cast<int>(scratch.size() / spare_bytes),
                             stream_.clusters()};
    const LongSums sums{static_cast<float*>(product.result.data), product.result.pitch,
                        reinterpret_cast<float*>(scratch.data()), product.accumulate};
    stream_.launch<LongKernel>(counted_gemm<LongKernel>, shape,
                               {elements(product.left), row_major(product.left.matrix.pitch),
                                elements(product.right), column_major(product.right.matrix.pitch)},
                               sums);
    if (shape.spare_tiles == 0) return;
    const dim3 threads(spare_columns / 4, adding_rows);
    const cudaLaunchConfig_t config{
        dim3(spare_rows / adding_rows, shape.clusters), threads, 0, stream_.stream, nullptr, 0};
    check_cuda(cudaLaunchKernelEx(&config, add_spares, shape, sums), "the launch of add_spares");
  }

  /// The weight's gradient is computed as its transpose, so that tiles divide the hidden size.
  template <class Result>
  void multiply_short(const Product& product) const {
    const auto run = [&]<class Kernel>(const Operand& left, const Operand& right, std::int64_t rows,
                                       std::int64_t columns, auto stride) {
      const CountedShape shape{static_cast<int>(rows),          static_cast<int>(columns),
                               static_cast<int>(product.inner), product.tokens,
                               product.left.transposed,         cached_band};
      auto* const result = static_cast<Result*>(product.result.data);
      typename Kernel::EpilogueArguments sums{{1, product.accumulate ? 1.0F : 0.0F},
                                              result,
                                              stride(product.result.pitch),
                                              result,
                                              stride(product.result.pitch)};
      if (product.unscale != nullptr) sums.thread.alpha_ptr = &product.unscale->factor;
      stream_.launch<Kernel>(
          counted_gemm<Kernel>, shape,
          {{elements(left), stride(left.matrix.pitch), elements(right), stride(right.matrix.pitch)},
           shape},
          sums);
    };
    if (product.left.transposed) {
      run.template operator()<ShortKernel<ColumnMajor, RowMajor, Result, ColumnMajor>>(
          product.right, product.left, product.columns, product.rows, column_major);
    } else {
      run.template operator()<ShortKernel<RowMajor, ColumnMajor, Result, RowMajor>>(
          product.left, product.right, product.rows, product.columns, row_major);
    }
  }

  HopperStream stream_;
};

}  // namespace

std::unique_ptr<Gemm> make_hopper_gemm(const Backend& backend) {
  return std::make_unique<HopperGemm>(backend);
}

}  // namespace kloss::detail
