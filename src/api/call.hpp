// One call, from the caller's arguments to the jobs that carry it out.
#pragma once

#include <string_view>

#include "kloss/arguments.hpp"
#include "linear/linear_call.hpp"
#include "sweep/ranks.hpp"
#include "sweep/row_jobs.hpp"

namespace kloss::detail {

/// The arguments of any verb. What the verb does not take is null.
struct Request {
  std::string_view verb;
  const Logits& logits;
  const Targets& targets;
  const Objective& objective;
  const Outputs* outputs = nullptr;
  const Gradient* gradient = nullptr;
  const Upstream* upstream = nullptr;
  const Output* save = nullptr;
  const Input* saved = nullptr;
};

struct Call {
  Block block;
  LinearCall linear;
  PrepareJob prepare;
  FinishJob finish;
  RowStatistics* saved = nullptr;
  Work work;
};

/// Throws std::invalid_argument for anything that the kernels could not honour. `ranks` is null
/// unless the vocabulary is sharded.
Call check_request(const Request& request, Memory memory, const Ranks* ranks);

}  // namespace kloss::detail
