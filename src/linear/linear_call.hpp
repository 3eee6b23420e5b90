// What a call with a linear source adds to its Block.
#pragma once

#include <optional>

#include "linear/epilogue/epilogue_gemm.hpp"
#include "linear/gemm/gemm.hpp"
#include "rows/row_function.hpp"
#include "sweep/schedule.hpp"

namespace kloss::detail {

struct LinearSource {
  Matrix hidden;
  Matrix weight;
  std::optional<Matrix> bias;  ///< with a pitch of 0, so that every row is the bias
  std::int64_t features;
  Type logit_type;
  bool allow_tf32;
  /// Saved from `forward` to `backward`: float32 logits, or bfloat16 exponentials.
  std::optional<Matrix> kept;

  bool is_aligned() const { return hidden.is_aligned() && weight.is_aligned(); }
};

/// Where one gradient goes.
struct Sink {
  Matrix matrix;
  bool accumulate;
};

/// How the gradient follows from stored exponentials (terms/exponentials.hpp).
enum class FromExponentials {
  by_factor,  ///< it is a multiple of them, except at the label
  by_pass,    ///< smoothing or the entropy's gradient changes every column
  not_at_all  ///< that pass would need a cap's slope, which has been multiplied into them
};

inline FromExponentials from_exponentials(const LossSpec& spec, bool entropy_gradient) {
  if (!spec.smoothed && !entropy_gradient) return FromExponentials::by_factor;
  return spec.student.curve == Curve::capped ? FromExponentials::not_at_all
                                             : FromExponentials::by_pass;
}

struct LinearCall {
  std::optional<LinearSource> student;
  std::optional<LinearSource> teacher;
  std::optional<Sink> hidden_gradient;
  std::optional<Sink> weight_gradient;
  std::optional<Sink> bias_gradient;
  bool partial_hidden = false;
  bool skip_dropped_rows = false;
  /// Whether these terms have a weight or an upstream gradient.
  bool entropy_gradient = false;
  bool z_loss_gradient = false;
  /// Whether an epilogue GEMM suits the call, judged only by what is the same on all ranks.
  bool suits_epilogue = false;
  const RowFunction* function = nullptr;  ///< of token_loss

  explicit operator bool() const { return student || teacher; }

  bool can_store_exponentials(const LossSpec& spec) const {
    return from_exponentials(spec, entropy_gradient) != FromExponentials::not_at_all;
  }
};

/// The largest block of logits that a call materializes at once.
struct Blocking {
  std::int64_t rows;
  std::int64_t columns;
  bool wide_weight_gradient = false;  ///< a 16-bit weight gradient is summed in a float32 copy
  bool epilogue = false;
};

/// What a context runs its calls with.
struct Resources {
  const Backend& backend;
  const SweepKernels& kernels;
  const Gemm& gemm;
  const EpilogueGemm* epilogue;  ///< null if there is none
  Communicator* communicator;    ///< null unless the vocabulary is sharded
};

}  // namespace kloss::detail
