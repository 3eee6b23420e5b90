// What a call with a linear source adds to its Block.
#pragma once

#include <optional>

#include "linear/epilogue_gemm.hpp"
#include "linear/gemm.hpp"

namespace kloss::detail {

struct LinearSource {
  Matrix hidden;
  Matrix weight;
  std::optional<Matrix> bias;  ///< with a pitch of 0, so that every row is the bias
  std::int64_t features;
  Type logit_type;
  bool allow_tf32;
  /// From `forward` to `backward`: float32 logits, or bfloat16 exponentials.
  std::optional<Matrix> kept;

  bool is_aligned() const { return hidden.is_aligned() && weight.is_aligned(); }
};

/// Where one gradient goes.
struct Sink {
  Matrix matrix;
  bool accumulate;
};

struct LinearCall {
  std::optional<LinearSource> student;
  std::optional<LinearSource> teacher;
  std::optional<Sink> hidden_gradient;
  std::optional<Sink> weight_gradient;
  std::optional<Sink> bias_gradient;
  bool partial_hidden = false;
  bool skip_dropped_rows = false;
  /// These terms have a weight or an upstream gradient.
  bool entropy_gradient = false;
  bool z_loss_gradient = false;
  /// An epilogue GEMM suits all that the ranks know of one another's calls.
  bool suits_epilogue = false;

  explicit operator bool() const { return student || teacher; }

  /// Whether the gradient differs from a multiple of the exponentials in every column.
  bool rewrites(const LossSpec& spec) const { return spec.smoothed || entropy_gradient; }
  /// A cap's slope cannot be told from an exponential that it has been multiplied into.
  bool exponentials_suffice(const LossSpec& spec) const {
    return !rewrites(spec) || spec.student.curve != Curve::capped;
  }
};

/// The largest block of logits that a call makes at once.
struct Blocking {
  std::int64_t rows;
  std::int64_t columns;
  bool wide_weight_gradient = false;  ///< a 16-bit one is summed in a float32 copy
  bool epilogue = false;
};

/// A context's means of running a linear call.
struct Tools {
  const Backend& backend;
  const Gemm& gemm;
  const EpilogueGemm* epilogue;  ///< null if there is none
  Communicator* communicator;
};

}  // namespace kloss::detail
