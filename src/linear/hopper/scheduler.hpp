// Runs CUTLASS's kernels on a TileWalk, in place of its own scheduler, whose extents are the
// host's.
#pragma once

#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <set>

#include "backend/cuda/status.hpp"
#include "linear/hopper/tile_walk.hpp"
#include "rows/live_rows.hpp"

namespace kloss::detail {

/// Two tiles, one below the other, share each load of the right operand.
inline constexpr int cluster_size = 2;
using Cluster = cute::Shape<cute::Int<cluster_size>, cute::_1, cute::_1>;
using Element = cutlass::bfloat16_t;

/// A band of 4096 rows of hidden states, or as many of their features, stays in the L2 cache.
inline constexpr int cached_band = 16;

/// The extents of a product, of which the device may shorten one.
struct CountedShape {
  int rows;
  int columns;
  int inner;
  LiveRows tokens;  ///< they replace `rows`, or `inner` if `counts_inner`
  bool counts_inner;
  int band;
  int spare_tiles = 0;
  int clusters = 0;  ///< set by the launch

  __device__ int live_rows() const { return counts_inner ? rows : tokens.count(); }
  __device__ int live_inner() const { return counts_inner ? tokens.count() : inner; }

  /// The walk's tiles are a whole cluster's.
  template <class Tile>
  static __host__ __device__ TileWalk::Extents tiles(int rows, int columns, int inner) {
    return {divide_up(rows, cluster_size * cute::size<0>(Tile{})),
            divide_up(columns, cute::size<1>(Tile{})), divide_up(inner, cute::size<2>(Tile{}))};
  }

  template <class Tile, bool kSplits>
  __device__ TileWalk walk() const {
    return {tiles<Tile>(live_rows(), columns, live_inner()), clusters, band,
            kSplits ? spare_tiles : 0};
  }
};

/// The names in this class are those that CUTLASS's kernels call.
template <class Tile, bool kSplits>
class WalkingScheduler : public cutlass::gemm::kernel::detail::PersistentTileSchedulerSm90 {
  using Base = cutlass::gemm::kernel::detail::PersistentTileSchedulerSm90;

 public:
  using Arguments = CountedShape;
  struct Params : Base::Params {
    CountedShape shape;

    __device__ TileWalk walk() const { return shape.walk<Tile, kSplits>(); }
  };
  struct WorkTileInfo : Base::WorkTileInfo {
    Piece piece;

    /// The kernel passes this to the epilogue.
    __device__ int reduction_subtile_idx() const { return piece.partial; }
  };

  template <class Shape, class Sum, class... More>
  static std::size_t get_workspace_size(More...) {
    return 0;
  }
  template <class... More>
  static Params to_underlying_arguments(auto, Tile, Cluster, auto, CountedShape shape, More...) {
    return {{}, shape};
  }

  __device__ explicit WalkingScheduler(const Params& params) : walk_(params.walk()) {}

  __device__ WorkTileInfo get_current_work() const {
    const Piece piece = walk_.at(blockIdx.x / cluster_size, turn_);
    const int row = piece.down * cluster_size + blockIdx.x % cluster_size;
    return {{row, piece.across, 0, piece.down >= 0}, piece};
  }
  __device__ WorkTileInfo initial_work_tile_info(Cluster) const { return get_current_work(); }
  __device__ void advance_to_next_work(int turns = 1) { turn_ += turns; }
  __device__ auto fetch_next_work(const auto&...) {
    advance_to_next_work();
    return cute::make_tuple(get_current_work(), true);
  }
  static __device__ int get_work_k_tile_start(const WorkTileInfo& work) { return work.piece.first; }
  static __device__ int get_work_k_tile_count(const WorkTileInfo& work, auto, Tile) {
    return work.piece.length;
  }

 private:
  TileWalk walk_;
  int turn_ = 0;
};

/// Selects that scheduler. Only a cooperative kernel can split its tiles.
template <bool kSplits>
struct Walking {};

template <class Mainloop, class Epilogue, bool kSplits = false>
using WalkingKernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>,
                                                           Mainloop, Epilogue, Walking<kSplits>>;

/// Whether this thread's cluster has any tile.
__device__ __forceinline__ bool has_work(const auto& params) {
  return params.scheduler.walk().at(blockIdx.x / cluster_size, 0).down >= 0;
}

inline auto row_major(std::int64_t pitch) {
  return cute::make_stride(pitch, cute::_1{}, std::int64_t{0});
}
inline auto column_major(std::int64_t pitch) {
  return cute::make_stride(cute::_1{}, pitch, std::int64_t{0});
}

/// A stream, and how much of its GPU it has.
struct HopperStream {
  cudaStream_t stream;
  int multiprocessors;
  /// The kernels that have been given their shared memory.
  mutable std::set<const void*> prepared{};

  int clusters() const { return multiprocessors / cluster_size; }

  /// Each cluster stays until it has no more tiles.
  template <class Cutlass>
  void launch(void (*kernel)(typename Cutlass::Params), CountedShape shape,
              const typename Cutlass::MainloopArguments& operands,
              const typename Cutlass::EpilogueArguments& epilogue) const {
    shape.clusters = clusters();
    const typename Cutlass::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGemm,
                                                {shape.rows, shape.columns, shape.inner, 1},
                                                operands,
                                                epilogue,
                                                {0, multiprocessors},
                                                shape};
    if (const auto* const address = reinterpret_cast<const void*>(kernel);
        !prepared.contains(address)) {
      check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      Cutlass::SharedStorageSize),
                 "cudaFuncSetAttribute");
      prepared.insert(address);
    }
    cudaLaunchAttribute cluster{};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {cluster_size, 1, 1};
    const cudaLaunchConfig_t config{dim3(shape.clusters * cluster_size),
                                    Cutlass::get_block_shape(),
                                    Cutlass::SharedStorageSize,
                                    stream,
                                    &cluster,
                                    1};
    check_cuda(
        cudaLaunchKernelEx(&config, kernel, Cutlass::to_underlying_arguments(arguments, nullptr)),
        "the launch of a CUTLASS GEMM");
  }
};

}  // namespace kloss::detail

template <bool kSplits, class Architecture, class Tile, class Cluster, std::uint32_t kStages>
struct cutlass::gemm::kernel::detail::TileSchedulerSelector<kloss::detail::Walking<kSplits>,
                                                            Architecture, Tile, Cluster, kStages> {
  using Scheduler = kloss::detail::WalkingScheduler<Tile, kSplits>;
};
