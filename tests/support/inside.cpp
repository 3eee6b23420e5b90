#include "support/inside.hpp"

#include "api/engine.hpp"
#include "support/plain_epilogue.hpp"

namespace kloss::test {

void fit_out(Context& context, const Place& place) {
  detail::Engine& engine = detail::Engine::of(context);
  engine.kernels().host_team_size = place.host_team_size;
  if (place.plain_epilogue) engine.set_epilogue(std::make_unique<PlainEpilogue>());
}

std::int64_t recomputed_blocks(const Context& context) {
  return detail::Engine::of(context).recomputed_blocks();
}

}  // namespace kloss::test
