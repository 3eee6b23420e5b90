// The last step of training a language model: from logits to loss and gradient.
//
// Each call is queued on the context's execution space instance. A wrong shape, type, layout or
// option throws std::invalid_argument before anything is written. So does bad data on the host,
// such as a label outside the vocabulary. On a device, bad data makes the loss NaN, and the first
// call that starts after the device has found it throws.
#pragma once

#include "kloss/arguments.hpp"
#include "kloss/array.hpp"
#include "kloss/communicator.hpp"
#include "kloss/context.hpp"
#include "kloss/half.hpp"
#include "kloss/objective.hpp"
#include "kloss/version.h"

namespace kloss {

/// The KLOSS_VERSION of the library.
int version();

/// Writes the outputs and the gradient. This is the fastest way to both.
void forward_backward(Context& context, const Logits& logits, const Targets& targets,
                      const Objective& objective, const Outputs& outputs, const Gradient& gradient,
                      const Upstream& upstream = {});

/// Writes the outputs and, if given, `saved`: packed float32 of shape [rows, saved_width], or
/// [rows, saved_width + K] with K ids, and one more with `among`. Only `backward` can read it, and
/// needs all its rows.
void forward(Context& context, const Logits& logits, const Targets& targets,
             const Objective& objective, const Outputs& outputs, const Output& saved = {});

/// Writes the gradient. The logits, targets and objective are those that `forward` saved from.
void backward(Context& context, const Logits& logits, const Targets& targets,
              const Objective& objective, const Input& saved, const Upstream& upstream,
              const Gradient& gradient);

/// Like `forward_backward`, for a loss that `function` computes from each row's own terms.
///
/// The rows come in consecutive blocks. For each, kloss queues the block's per-row outputs, calls
/// `function`, and queues the block's gradient, so a Linear takes three GEMMs. `function` must
/// queue its work on the context's execution space instance, and may not use the context itself.
///
/// kloss applies the row weights and the reduction, and multiplies the gradient by `upstream`. The
/// objective's term weights must keep their defaults, and are not used. Targets::ids are refused.
/// If `function` throws or returns a wrong array, earlier blocks have been written.
void token_loss(Context& context, const Logits& logits, const Targets& targets,
                const Objective& objective, const Outputs& outputs, const Gradient& gradient,
                const TokenFunction& function, const Factor& upstream = {});

/// Multiplies a finished gradient by a scalar, or by [rows] of float32, which rounds it a second
/// time. If a scalar turns out to be 1, the gradient is neither read nor written. 0 stays 0,
/// whatever the factor.
void rescale(Context& context, const Output& gradient, const Factor& factor);

}  // namespace kloss
