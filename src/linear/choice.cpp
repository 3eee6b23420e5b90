// Which GEMM and which fused producer a context gets. A new GPU's is a folder like hopper/,
// and a case here.
#include "linear/gemm/gemm.hpp"
#include "linear/producer/producer.hpp"

namespace kloss::detail {

std::unique_ptr<Gemm> make_gemm(const Backend& backend) {
#ifdef KLOSS_HAS_CUBLAS
  if (backend.memory() == Memory::device) return make_cublas_gemm(backend);
#endif
  return make_kokkos_gemm(backend);
}

std::unique_ptr<Producer> make_fused_producer([[maybe_unused]] const Backend& backend) {
#ifdef KLOSS_HAS_CUTLASS
  if (backend.memory() == Memory::device) return make_hopper_producer(backend);
#endif
  return nullptr;
}

}  // namespace kloss::detail
