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

/// A matrix's pitch, in the form that a kernel takes.
template <class Stride>
Stride stride_of(const Matrix& matrix) {
  if constexpr (std::is_same_v<Stride, decltype(row_major(0))>) {
    return row_major(matrix.pitch);
  } else {
    return column_major(matrix.pitch);
  }
}

const Element* elements(const Operand& operand) {
  return static_cast<const Element*>(operand.matrix.data);
}

constexpr int tile_rows = 128;
constexpr int widest_tile = 256;

template <int kColumns>
using Tile = cute::Shape<cute::Int<tile_rows>, cute::Int<kColumns>, cute::_64>;

/// Calls `use` with the tile that suits a gradient of `features` columns. A narrower tile loads
/// more for each product, so it is chosen only if the padded width shrinks by over a 32nd.
template <class Use>
void with_fitting_tile(std::int64_t features, Use use) {
  int best = widest_tile;
  for (const int columns : {192, 128}) {
    if (32 * round_up(features, columns) < 31 * round_up(features, best)) best = columns;
  }
  best == 128 ? use(Tile<128>{}) : best == 192 ? use(Tile<192>{}) : use(Tile<widest_tile>{});
}

// The hidden gradient has few tiles and a long inner axis. So both warp groups share a tile, and
// the last wave is split.

constexpr int spare_rows = cluster_size * tile_rows;
constexpr int spare_columns = widest_tile;
constexpr std::size_t spare_bytes = sizeof(float) * spare_rows * spare_columns;

/// Where a long product's float32 sums go.
struct LongSums {
  float* result;
  std::int64_t pitch;
  float* spares;
  bool accumulate;

  __device__ float* spare(int number) const { return spares + number * spare_rows * spare_columns; }
};

template <class LongTile>
using NoStore = typename cutlass::epilogue::collective::CollectiveBuilder<
    Sm90, TensorOp, LongTile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float,
    float, void, RowMajor, 1, float, RowMajor, 1,
    cutlass::epilogue::NoSmemWarpSpecialized>::CollectiveOp;

/// Stores straight from the registers, which is slow but rare, and leaves all shared memory to the
/// operands.
template <class LongTile, class Base = NoStore<LongTile>>
class LongEpilogue : public Base {
 public:
  using Arguments = LongSums;
  struct Params : Base::Params {
    LongSums sums;
  };

  static Params to_underlying_arguments(const auto&, const LongSums& sums, void*) {
    return {{}, sums};
  }
  static std::size_t get_workspace_size(const auto&, const LongSums&) { return 0; }

  __device__ LongEpilogue(const Params& params, typename Base::TensorStorage& shared)
      : Base(params, shared), sums_(params.sums) {}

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

template <class LongTile>
using LongKernel = WalkingKernel<Multiply<RowMajor, RowMajor, LongTile, LongEpilogue<LongTile>,
                                          cutlass::gemm::KernelTmaWarpSpecializedCooperative>,
                                 LongEpilogue<LongTile>, true>;

/// Adds the spare tiles to the result, in order. Each thread takes four columns of one row.
constexpr int adding_rows = 4;
template <class LongTile>
__global__ void add_spares(CountedShape shape, LongSums sums) {
  const TileWalk walk = shape.walk<LongTile, true>();
  const int tile = blockIdx.y;
  if (tile >= walk.split_tiles()) return;
  const int row = blockIdx.x * adding_rows + threadIdx.y;
  const int column = threadIdx.x * 4;
  const int result_row = walk.end_of(tile, 0).down * spare_rows + row;
  const int result_column = walk.end_of(tile, 0).across * cute::size<1>(LongTile{}) + column;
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

template <class ShortTile, class Result, class Layout>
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

template <class ShortTile, class Left, class Right, class Result, class Layout>
using ShortKernel = WalkingKernel<
    CountedOperands<Multiply<Left, Right, ShortTile, ShortEpilogue<ShortTile, Result, Layout>,
                             cutlass::gemm::KernelTmaWarpSpecializedPingpong>>,
    ShortEpilogue<ShortTile, Result, Layout>>;

/// The band for a left operand that is a block of logits, and so too large for the cache. Bands of
/// 1 to 16 are within a few percent, and this one is the best.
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
    if (!product.left.transposed && !product.right.transposed) {
      return with_fitting_tile(product.columns, [&]<class Fitting>(Fitting) {
        multiply_long<Fitting>(product, scratch);
      });
    }
    product.result.type == Type::float32 ? multiply_short<float>(product)
                                         : multiply_short<Element>(product);
  }

  template <class LongTile>
  void multiply_long(const Product& product, std::span<char> scratch) const {
    using Kernel = LongKernel<LongTile>;
    const CountedShape shape{static_cast<int>(product.rows),
                             static_cast<int>(product.columns),
                             static_cast<int>(product.inner),
                             product.tokens,
                             false,
                             long_band,
                             static_cast<int>(scratch.size() / spare_bytes),
                             stream_.clusters()};
    const Operand& left = product.left;
    const Operand& right = product.right;
    const LongSums sums{static_cast<float*>(product.result.data), product.result.pitch,
                        reinterpret_cast<float*>(scratch.data()), product.accumulate};
    stream_.launch<Kernel>(counted_gemm<Kernel>, shape,
                           {elements(left), stride_of<typename Kernel::StrideA>(left.matrix),
                            elements(right), stride_of<typename Kernel::StrideB>(right.matrix)},
                           sums);
    if (shape.spare_tiles == 0) return;
    const dim3 threads(cute::size<1>(LongTile{}) / 4, adding_rows);
    const cudaLaunchConfig_t config{
        dim3(spare_rows / adding_rows, shape.clusters), threads, 0, stream_.stream, nullptr, 0};
    check_cuda(cudaLaunchKernelEx(&config, add_spares<LongTile>, shape, sums),
               "the launch of add_spares");
  }

  template <class Result>
  void multiply_short(const Product& product) const {
    if (!product.left.transposed)
      return launch_short<ShortKernel<Tile<192>, RowMajor, ColumnMajor, Result, RowMajor>>(product);
    with_fitting_tile(product.columns, [&]<class Fitting>(Fitting) {
      // The widest tile has too many sums for one warp group. But a cluster has as many rows as
      // that tile has columns, so the weight's gradient is then computed as its transpose.
      constexpr bool transposes = cute::size<1>(Fitting{}) == widest_tile;
      using Shape = std::conditional_t<transposes, Tile<192>, Fitting>;
      using Layout = std::conditional_t<transposes, ColumnMajor, RowMajor>;
      launch_short<ShortKernel<Shape, ColumnMajor, RowMajor, Result, Layout>, transposes>(product);
    });
  }

  template <class Kernel, bool kTransposes = false>
  void launch_short(const Product& product) const {
    const Operand& left = kTransposes ? product.right : product.left;
    const Operand& right = kTransposes ? product.left : product.right;
    const CountedShape shape{static_cast<int>(kTransposes ? product.columns : product.rows),
                             static_cast<int>(kTransposes ? product.rows : product.columns),
                             static_cast<int>(product.inner),
                             product.tokens,
                             product.left.transposed,
                             product.left.transposed && !kTransposes ? long_band : cached_band};
    auto* const result = static_cast<typename Kernel::ElementD*>(product.result.data);
    const auto pitch = stride_of<typename Kernel::StrideD>(product.result);
    typename Kernel::EpilogueArguments sums{
        {1, product.accumulate ? 1.0F : 0.0F}, result, pitch, result, pitch};
    if (product.unscale != nullptr) sums.thread.alpha_ptr = &product.unscale->factor;
    stream_.launch<Kernel>(counted_gemm<Kernel>, shape,
                           {{elements(left), stride_of<typename Kernel::StrideA>(left.matrix),
                             elements(right), stride_of<typename Kernel::StrideB>(right.matrix)},
                            shape},
                           sums);
  }

  HopperStream stream_;
};

}  // namespace

std::unique_ptr<Gemm> make_hopper_gemm(const Backend& backend) {
  return std::make_unique<HopperGemm>(backend);
}

}  // namespace kloss::detail
