// Products on the host by a BLAS alone, for where Kokkos Kernels is absent or cannot run.
#pragma once

#include <memory>
#include <string>

#include "linear/gemm/gemm.hpp"

namespace kloss::detail {

/// The address of a Fortran sgemm with 32-bit integers, such as PyTorch's. It serves if the program
/// links none. Call this before any context is made.
void offer_sgemm(void* function);

/// The name of the file that holds the sgemm in use. It is empty if there is none.
std::string sgemm_library();

/// Without an sgemm, it refuses each product.
std::unique_ptr<Gemm> make_blas_gemm(const Backend& backend);

}  // namespace kloss::detail
