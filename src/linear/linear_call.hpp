// What a call with a linear source adds to its Block.
#pragma once

#include <optional>

#include "linear/gemm.hpp"

namespace kloss::detail {

struct LinearSource {
  Matrix hidden;
  Matrix weight;
  std::optional<Matrix> bias;  ///< with a pitch of 0, so that every row is the bias
  std::int64_t features;
  Type logit_type;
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

  explicit operator bool() const { return student || teacher; }
};

/// The largest block of logits that a call makes at once.
struct Blocking {
  std::int64_t rows;
  std::int64_t columns;
  bool wide_weight_gradient = false;  ///< a 16-bit one is summed in a float32 copy
};

/// A context's means of running a linear call.
struct Tools {
  const Backend& backend;
  const Gemm& gemm;
  Communicator* communicator;
};

}  // namespace kloss::detail
