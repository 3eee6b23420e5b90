#include "linear/deferred_weight.hpp"

namespace kloss::detail {

void DeferredWeight::run(const Resources& resources, SharedState* state, char* memory,
                         const Matrix& gradient, std::int64_t rows, const Number& factor) const {
  const auto moved = [&](const void* address) -> void* {
    return address == nullptr ? nullptr : memory + (static_cast<const char*>(address) - workspace);
  };
  Product now = product;
  now.left.matrix.data = moved(product.left.matrix.data);
  now.right.matrix.data = moved(product.right.matrix.data);
  now.tokens.end = static_cast<const int*>(moved(product.tokens.end));
  now.result = gradient;
  now.unscale = &state->unscale;

  const Backend& backend = resources.backend;
  launch(backend, SplitFactorJob{factor, state});
  (is_counted ? *resources.counted_gemm() : resources.gemm)
      .run(now, {static_cast<char*>(moved(scratch.data())), scratch.size()});
  launch(backend,
         CopyJob{{gradient}, {gradient}, now.rows, now.columns, {{&state->unusable_factor}}});
  launch(backend, CopyJob::zeros({gradient.from(now.rows)}, rows - now.rows, now.columns));
}

}  // namespace kloss::detail
