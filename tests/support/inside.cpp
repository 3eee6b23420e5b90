#include "support/inside.hpp"

#include "api/engine.hpp"
#include "rows/slicing.hpp"
#include "sweep/single_read_plan.hpp"

namespace kloss::test {

void fit_out(Context& context, const Place& place) {
  detail::Engine& engine = detail::Engine::of(context);
  engine.kernels().host_team_size = place.host_team_size;
  if (place.forces_fast_paths) engine.force_fast_paths();
}

bool has_fused_producer(const Context& context) {
  return detail::Engine::of(context).producer_kind() == detail::ProducerKind::fused;
}

std::size_t single_read_width(const Context& context) {
  const detail::GpuLimits gpu = detail::Engine::of(context).backend().limits();
  return detail::most_slice_columns(sizeof(float),
                                    detail::SingleReadPlan::of(gpu, false).slice_bytes);
}

std::pair<std::int64_t, std::int64_t> block_shape(const Context& context) {
  const auto& plan = detail::Engine::of(context).latest_plan(detail::Verb::forward_backward);
  return {plan.blocking.rows, plan.blocking.columns};
}

std::int64_t recomputed_blocks(const Context& context) {
  return detail::Engine::of(context).recomputed_blocks();
}

std::vector<std::int64_t> tokens_of_gemms(Context& context, const std::function<void()>& calls) {
  std::vector<std::int64_t> tokens;
  detail::Gemm& gemm = detail::Engine::of(context).gemm();
  gemm.observer = [&](const detail::Product& product) {
    tokens.push_back(product.left.transposed ? product.inner : product.rows);
  };
  calls();
  gemm.observer = nullptr;
  return tokens;
}

}  // namespace kloss::test
