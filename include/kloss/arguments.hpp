// What a call reads and writes. Matrices have one row per token, and adjacent columns.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <utility>
#include <variant>

#include "kloss/array.hpp"
#include "kloss/objective.hpp"

namespace kloss {

/// The logits hidden * transpose(weight) + bias. They are materialized only a block at a time.
struct Linear {
  Input hidden{};  ///< [rows, features] of float32, bfloat16 or float16
  Input weight{};  ///< [width, features] of the same type
  Input bias{};    ///< optional: [width] of that type or float32, adjacent
  /// Rounds the logits to the weight's type, as a separate layer would. Without a bias, that is
  /// faster and halves their memory.
  bool round_logits = false;
  /// Lets a GPU round float32 operands to TF32, in all three GEMMs.
  bool allow_tf32 = false;
  /// Optional, for the student: [n, width rounded up to a multiple of 8], with rows on 16-byte
  /// boundaries. `forward` saves the logits of n rows there, so that `backward` recomputes only the
  /// rest; n is from 1 to all rows. That `backward` must have the same targets, and overwrites it.
  /// It is float32. On a GPU it may be bfloat16, for an aligned bfloat16 layer without a dense
  /// teacher.
  Output kept{};
};

/// The student's logits: [rows, width] of float32, bfloat16 or float16, or the layer that computes
/// them.
using Logits = std::variant<Input, Linear>;

/// A teacher's distribution, [rows, width]. Each row is divided by its sum.
struct Probabilities {
  Input values;
};

/// A teacher's logits or probabilities, with a type and a padded width of their own.
using Teacher = std::variant<Input, Probabilities, Linear>;

/// The most ids that a row may be given, or asked for.
inline constexpr int most_ids = 1024;
/// The most ids in a row of Targets::among.
inline constexpr int most_among = 4096;

/// What the student is compared with, and which rows count. Every member is optional.
struct Targets {
  Input labels{};                    ///< [rows] of int32 or int64
  Teacher teacher{};                 ///< goes with Objective::divergence
  Input mask{};                      ///< [rows] of bool or whole numbers; a row with 0 is ignored
  Input row_weights{};               ///< [rows] of float32; they enter no denominator
  Input class_weights{};             ///< [vocab_size] of float32, adjacent
  std::int64_t ignore_index = -100;  ///< a row with this label is ignored
  /// Whether a Linear's GEMMs leave out ignored rows, and the gradient's GEMMs those whose gradient
  /// is 0. If unset, they do wherever that needs no wait: on the host, and on Hopper for an aligned
  /// bfloat16 layer with over 256 rows. If true, other calls wait for the device to count the rows.
  std::optional<bool> skip_dropped_rows{};
  /// [rows, K] of int32 or int64: chosen columns, or -1 as padding. It excludes `teacher`.
  Input ids{};
  /// [rows, K] of float32, bfloat16 or float16: a teacher's log p at `ids`, which may then not
  /// repeat. It goes with Objective::divergence and Objective::tail. A row without ids is ignored.
  Input teacher_log_probs{};
  /// [rows, K] of int32 or int64: each row's softmax runs over these columns and its label alone.
  /// -1 is padding, and a repeat counts once. It needs `labels`, and excludes `ids` and a teacher.
  Input among{};
};

/// Where results go. Every member is optional, and float32 unless it says otherwise.
struct Outputs {
  Output loss{};             ///< the objective: a scalar, or [rows] with Reduction::none
  Terms<Output> rows{};      ///< [rows]: a term's own value, without any weight
  Terms<Output> reduced{};   ///< scalars: `loss` is their sum, each times its term's weight
  Output argmax{};           ///< [rows] of int32 or int64; -1 for an ignored row
  Output count{};            ///< a scalar of int32 or int64: the rows that are not ignored
  Output log_probs{};        ///< [rows, K]: log q at Targets::ids, and 0 at padding
  Output mean_logit{};       ///< [rows]: the mean of u
  Output log_sum_squares{};  ///< [rows]: log sum q^2
  /// In `forward`, [rows, k] of int32 or int64: the likeliest columns in falling order, the lowest
  /// first among equals. It has -1 past the vocabulary's size, and for an ignored row.
  Output top_ids{};
  Output top_log_probs{};  ///< [rows, k]: log q at those
};

/// The floats per row that `forward` saves for `backward`, with one more for each of K ids. With
/// Targets::among, it saves K + 1 more.
inline constexpr int saved_width = 16;

/// The gradients of the caller's own result by kloss's outputs, in float32. With no member given,
/// the loss has the gradient 1; otherwise an absent member counts as 0.
struct Upstream {
  Factor loss{};        ///< a scalar, or [rows] with Reduction::none
  Terms<Input> rows{};  ///< [rows], for Outputs::rows
  Input log_probs{};    ///< [rows, K], for Outputs::log_probs
};

/// Where one gradient goes. The array has the shape of the input that it belongs to.
struct Destination {
  Output array{};
  bool accumulate = false;

  Destination() = default;
  template <class Values>
  requires std::is_convertible_v<Values, Output> Destination(const Values& values)
      : array(values) {}
};

/// Adds the gradient to what `array` holds, instead of overwriting it.
inline Destination add_to(const Output& array) {
  Destination destination(array);
  destination.accumulate = true;
  return destination;
}

/// Each member is optional, and has the weight's type or float32.
struct LinearGradient {
  Destination hidden{};
  Destination weight{};
  Destination bias{};
  /// With a shard, leaves this rank's part of the hidden gradient unsummed.
  bool partial_hidden = false;
};

/// For stored logits, an array of their type; pass the logits themselves to overwrite them.
using Gradient = std::variant<Destination, LinearGradient>;

/// The rows [first, second). Kokkos::subview takes it as it is.
using RowRange = std::pair<std::int64_t, std::int64_t>;

/// What the function of `token_loss` returns. Each array is float32, with one element for each row
/// of its RowRange. An absent array counts as zeros, and ignored rows' elements may hold anything.
struct TokenLosses {
  Input loss{};             ///< each row's loss
  Terms<Input> gradient{};  ///< its derivative by each term, which must be in Outputs::rows
};

using TokenFunction = std::function<TokenLosses(const RowRange& rows)>;

}  // namespace kloss
