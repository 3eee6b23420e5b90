// Which tiles of a GEMM each cluster computes, when only the device knows one of the extents.
// This is plain arithmetic, so the host can test it.
#pragma once

#include "simd/storage.hpp"

namespace kloss::detail {

/// A tile's run along the inner axis. Places and lengths count tiles.
struct Piece {
  int down = -1;  ///< negative if the cluster has no more work
  int across = 0;
  int first = 0;
  int length = 0;
  int partial = -1;  ///< the spare tile that takes the sums, or -1 for the result itself
};

/// Clusters take tiles in turn, a wave at a time. If the last wave would leave clusters idle, those
/// take the ends of that wave's inner axis, and write their sums to spare tiles.
class TileWalk {
 public:
  /// A shorter piece would spend too much of its time on storing its sums.
  static constexpr int least_piece = 16;
  /// With fewer idle clusters than one for this many tiles, the ends take longer than they save.
  static constexpr int most_own_shares = 8;

  struct Extents {
    int down;
    int across;
    int along;
  };

  /// The tiles of a wave lie in a `band` of this many tiles down, so that they share their loads.
  KLOSS_INLINE TileWalk(Extents tiles, int clusters, int band, int spare_tiles)
      : tiles_(tiles),
        clusters_(clusters),
        band_(band),
        whole_(tiles.along > 0 ? tiles.down * tiles.across : 0) {
    const int last_wave = whole_ % clusters;
    if (spare_tiles == 0 || last_wave == 0) return;
    const int idle = clusters - last_wave;
    const int own_shares = divide_up(last_wave, idle);
    const int ends =
        Least{}(Greatest{}(idle / last_wave, 1),
                Least{}(spare_tiles / last_wave, tiles.along / least_piece - own_shares));
    if (ends < 1 || own_shares > most_own_shares) return;
    whole_ -= last_wave;
    split_ = last_wave;
    ends_ = ends;
    shares_ = own_shares + ends;
  }

  /// The tiles that are split, and the spare tiles that each of them has.
  KLOSS_INLINE int split_tiles() const { return split_; }
  KLOSS_INLINE int ends() const { return ends_; }
  /// One of a split tile's ends.
  KLOSS_INLINE Piece end_of(int tile, int end) const {
    const int share = shares_ - ends_ + end;
    return piece(whole_ + tile, share, share + 1, end * split_ + tile);
  }

  /// A cluster's work in its turn, counted from 0.
  KLOSS_INLINE Piece at(int cluster, int turn) const {
    if (const int tile = turn * clusters_ + cluster; tile < whole_) return piece(tile, 0, shares_);
    if (split_ == 0) return {};
    turn -= whole_ / clusters_;
    if (cluster < split_) return turn == 0 ? piece(whole_ + cluster, 0, shares_ - ends_) : Piece{};
    const int end = turn * (clusters_ - split_) + cluster - split_;
    return end < split_ * ends_ ? end_of(end % split_, end / split_) : Piece{};
  }

 private:
  KLOSS_INLINE Piece piece(int tile, int first_share, int end_share, int partial = -1) const {
    const int top = tile / tiles_.across / band_ * band_;
    const int height = Least{}(band_, tiles_.down - top);
    const int in_band = tile - top * tiles_.across;
    const auto start = [&](int share) {
      return static_cast<int>(std::int64_t{tiles_.along} * share / shares_);
    };
    return {top + in_band % height, in_band / height, start(first_share),
            start(end_share) - start(first_share), partial};
  }

  Extents tiles_;
  int clusters_;
  int band_;
  int whole_;  ///< the tiles that one cluster computes alone
  int split_ = 0;
  int ends_ = 0;
  int shares_ = 1;  ///< of the inner axis. An end is one share
};

}  // namespace kloss::detail
