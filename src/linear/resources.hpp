#pragma once

#include "linear/gemm/gemm.hpp"
#include "linear/producer/producer.hpp"
#include "sweep/schedule.hpp"

namespace kloss::detail {

/// What a context runs its calls with.
struct Resources {
  const Backend& backend;
  const SweepKernels& kernels;
  const Gemm& gemm;
  const Producer* producer;    ///< null for the host's vector kernels, which need none
  Communicator* communicator;  ///< null unless the vocabulary is sharded
  bool forces_fast_paths;      ///< for tests, whose calls are too small to gain from a fast path

  const Gemm* counted_gemm() const {
    return producer != nullptr ? producer->counted_gemm() : nullptr;
  }
};

}  // namespace kloss::detail
