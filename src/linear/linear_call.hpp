// What a call with a linear source adds to its Block.
#pragma once

#include <optional>

#include "linear/deferred_weight.hpp"
#include "rows/row_function.hpp"

namespace kloss::detail {

struct LinearSource : LayerBlock {
  /// Saved from `forward` to `backward`: float32 logits, or bfloat16 exponentials.
  std::optional<Matrix> kept;
  std::int64_t kept_rows = 0;  ///< the loop's first rows, which that holds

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

/// What a block holds between its GEMM and the gradient's. Each is a file in stored/.
enum class Form { logits, exponentials, distances };

/// Which rows a call leaves out of its GEMMs. All but `reader` is the same on all ranks.
struct Skipping {
  /// Who learns how many rows are left. Unless someone does, the GEMMs cover all rows.
  enum Reader { nobody, host, device };

  bool ignored_rows = false;  ///< they are moved behind the others
  bool idle_rows = false;     ///< see skipping/idle_rows.hpp
  bool suits_counted_gemm = false;
  Reader reader = nobody;
};

struct LinearCall {
  std::optional<LinearSource> student;
  std::optional<LinearSource> teacher;
  std::optional<Sink> hidden_gradient;
  std::optional<Sink> weight_gradient;
  std::optional<Sink> bias_gradient;
  bool partial_hidden = false;
  Skipping skipping{};
  /// Whether these terms have a weight or an upstream gradient.
  bool entropy_gradient = false;
  bool z_loss_gradient = false;
  /// Whether the objective or an output has more than the divergence.
  bool has_student_terms = false;
  /// The producer's form that suits the call, if any, judged by what is the same on all ranks.
  std::optional<Form> compact_form{};
  const RowFunction* function = nullptr;  ///< of token_loss
  DeferredWeight* deferred_weight = nullptr;
  bool restricts = false;  ///< as in ChosenCall

  explicit operator bool() const { return student || teacher; }

  std::int64_t kept_rows() const { return student ? student->kept_rows : 0; }

  bool can_store_exponentials(const LossSpec& spec) const {
    return from_exponentials(spec, entropy_gradient) != FromExponentials::not_at_all;
  }
};

}  // namespace kloss::detail
