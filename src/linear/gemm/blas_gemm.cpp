#include "linear/gemm/blas_gemm.hpp"

#include <dlfcn.h>

#include <filesystem>

#include "linear/gemm/staged_gemm.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" [[gnu::weak]] void sgemm_(const char*, const char*, const int*, const int*, const int*,
                                     const float*, const float*, const int*, const float*,
                                     const int*, const float*, float*, const int*);

namespace kloss::detail {
namespace {

decltype(&sgemm_) sgemm = &sgemm_;

class BlasGemm final : public StagedGemm {
 public:
  using StagedGemm::StagedGemm;

  void start() override {
    if (backend_.memory() != Memory::host)
      throw std::invalid_argument("kloss: a Linear on this device needs Kokkos Kernels");
    if (sgemm != nullptr) return;
    throw std::invalid_argument(
        "kloss: a Linear on the host needs Kokkos Kernels or a BLAS, and has neither. Put it on "
        "the GPU, pass its logits, or build kloss again with KokkosKernels_ROOT set");
  }

 private:
  /// The BLAS is column-major, so it computes the transposed product.
  void multiply_floats(const Product& product) const override {
    const auto narrow = [](std::int64_t count) { return static_cast<int>(count); };
    const Matrix& left = product.left.matrix;
    const Matrix& right = product.right.matrix;
    const int sizes[]{narrow(product.columns), narrow(product.rows), narrow(product.inner)};
    const int pitches[]{narrow(right.pitch), narrow(left.pitch), narrow(product.result.pitch)};
    const float one = 1;
    const float former = product.accumulate ? 1 : 0;
    sgemm(product.right.transposed ? "T" : "N", product.left.transposed ? "T" : "N", &sizes[0],
          &sizes[1], &sizes[2], &one, static_cast<const float*>(right.data), &pitches[0],
          static_cast<const float*>(left.data), &pitches[1], &former,
          static_cast<float*>(product.result.data), &pitches[2]);
  }
};

}  // namespace

void offer_sgemm(void* function) {
  if (sgemm == nullptr) sgemm = reinterpret_cast<decltype(sgemm)>(function);
}

std::string sgemm_library() {
  if (sgemm == nullptr) return "";
  Dl_info library{};
  if (dladdr(reinterpret_cast<void*>(sgemm), &library) == 0) return "the program's own";
  return std::filesystem::weakly_canonical(library.dli_fname).filename();
}

std::unique_ptr<Gemm> make_blas_gemm(const Backend& backend) {
  return std::make_unique<BlasGemm>(backend);
}

}  // namespace kloss::detail
