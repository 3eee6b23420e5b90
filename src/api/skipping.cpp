#include "api/skipping.hpp"

#include "api/compact_form.hpp"

namespace kloss::detail {
namespace {

bool may_have_idle_rows(const Request& request) {
  const Upstream& upstream = request.upstream;
  return request.verb == Verb::token_loss || request.targets.row_weights ||
         request.targets.class_weights || upstream.loss.array.extent[0] > 1 ||
         request.has_term_upstream();
}

}  // namespace

Skipping skipping_of(const Request& request, const Call& call, const Resources& resources) {
  const LinearCall& linear = call.linear;
  const auto both_layers = [&](auto holds) {
    return linear.student && holds(*linear.student) && (!linear.teacher || holds(*linear.teacher));
  };
  const bool on_host = resources.backend.memory() == Memory::host;
  const bool suits_counted_gemm =
      resources.counted_gemm() != nullptr && both_layers([](const LinearSource& layer) {
        return producer_serves(layer.weight.type, layer.features);
      });
  const bool gains = call.block.rows > LiveRows::granule || resources.forces_fast_paths;
  const Targets& targets = request.targets;
  if (!targets.skip_dropped_rows.value_or(on_host ? linear.student.has_value()
                                                  : suits_counted_gemm && gains)) {
    return {};
  }
  // The counted GEMMs serve even a call without a row to skip, since they are no slower.
  Skipping result{.ignored_rows = targets.labels || targets.mask || targets.teacher_log_probs,
                  .idle_rows = call.work.gradient && linear.student && may_have_idle_rows(request),
                  .suits_counted_gemm = suits_counted_gemm};
  if (suits_counted_gemm && both_layers([](const auto& layer) { return layer.is_aligned(); })) {
    result.reader = Skipping::device;
  } else if (on_host || targets.skip_dropped_rows.value_or(false)) {
    result.reader = Skipping::host;
  }
  return result;
}

}  // namespace kloss::detail
