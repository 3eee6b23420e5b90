// Which GEMMs a context gets. A new GPU's GEMM is a file in this folder, or in ../epilogue/ if it
// computes the terms itself, and a case here.
#include <climits>

#include "linear/epilogue/epilogue_gemm.hpp"
#include "linear/gemm/gemm.hpp"

namespace kloss::detail {

std::unique_ptr<Gemm> make_gemm(const Backend& backend) {
#ifdef KLOSS_HAS_CUBLAS
  if (backend.memory() == Memory::device) return make_cublas_gemm(backend);
#endif
  return make_kokkos_gemm(backend);
}

std::unique_ptr<EpilogueGemm> make_epilogue_gemm([[maybe_unused]] const Backend& backend) {
#ifdef KLOSS_HAS_CUTLASS
  if (backend.memory() == Memory::device)
    return make_hopper_gemm(backend.device(), backend.stream(), backend.multiprocessors());
#endif
  return nullptr;
}

bool has_epilogue_gemm([[maybe_unused]] int device) {
#ifdef KLOSS_HAS_CUTLASS
  return make_hopper_gemm(device, nullptr, INT_MAX) != nullptr;
#else
  return false;
#endif
}

}  // namespace kloss::detail
