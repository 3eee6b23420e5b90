// What to compute. docs/losses.md has the formulas.
#pragma once

#include <cstdint>
#include <optional>

#include "kloss/array.hpp"

namespace kloss {

/// u = softcap * tanh(scale * x / softcap) / temperature, or scale * x / temperature without a cap.
/// Scale and temperature lie in [1e-6, 1e6], the cap in [1e-6, 1e20].
struct Transform {
  float scale = 1;
  std::optional<float> softcap{};
  float temperature = 1;
  /// In place of `temperature`: [rows] of float32. A value out of range counts as a bad label.
  Input row_temperatures{};
  /// Leave this alone. It is false only in Objective::teacher_transform's default, which tells that
  /// from an explicit `{}`.
  bool stated = true;
};

/// How the student's distribution q is compared with the teacher's p.
enum class Divergence {
  none,
  cross_entropy,  ///< -sum p log q
  forward_kl,     ///< KL(p, q)
  reverse_kl,     ///< KL(q, p)
  jsd,            ///< beta KL(p, m) + (1 - beta) KL(q, m), with m = beta p + (1 - beta) q
  tvd,            ///< total variation: sum |p - q| / 2
};

/// What a teacher that lists a set S of ids says of the other columns. P and Q are the sums of p
/// and q over S.
enum class Tail {
  bucket,       ///< they are one more class, with max(1 - P, tail_floor) and 1 - Q
  drop,         ///< the sum runs over S alone, so a KL can be negative
  zero,         ///< the teacher is p / P on S, and 0 elsewhere; this has no reverse KL
  renormalize,  ///< the models are p / P and q / Q on S; no other column gets a gradient
};

enum class Reduction { none, sum, mean };

/// A weighted sum of terms. A term whose weight is 0 costs nothing unless it is an output.
struct Objective {
  /// Weighs the cross-entropy with the labels, if there are labels. At 0, the labels only
  /// select the rows to ignore.
  float label_weight = 1;
  float label_smoothing = 0;
  float z_weight = 0;
  float log_sum_exp_weight = 0;
  float log_prob_weight = 0;
  float entropy_weight = 0;

  Divergence divergence = Divergence::none;
  float divergence_weight = 1;
  /// The teacher's share of the JSD's mixture. 0 means forward KL and 1 reverse KL.
  double beta = 0.5;

  Transform transform{};
  /// If the student has a transform, set this one too; `{}` means none. A teacher's probabilities
  /// or top-k take only a temperature, which divides log p.
  Transform teacher_transform{.stated = false};
  /// Columns at or past this are padding. The default is the student's width, over all ranks, and
  /// a teacher must then have the same width.
  std::optional<std::int64_t> vocab_size{};

  Reduction reduction = Reduction::mean;
  /// Divides the sum over rows, in place of the mean's own denominators.
  Factor divisor{};

  /// Divides both models' u once more, for the divergence only.
  std::optional<float> distillation_temperature{};

  // For Targets::teacher_log_probs.
  Tail tail = Tail::bucket;
  double tail_floor = 1e-8;
};

/// One value for each term of an objective.
template <class T>
struct Terms {
  T cross_entropy{};
  T z_loss{};
  T log_sum_exp{};
  T log_prob{};
  T entropy{};
  T divergence{};
};

}  // namespace kloss
