// Products by Kokkos Kernels.
#include "backend/space.hpp"
#include "linear/gemm/blas_gemm.hpp"
#include "linear/gemm/staged_gemm.hpp"

#ifdef KLOSS_HAS_KOKKOS_KERNELS
#include <KokkosBlas3_gemm.hpp>
#endif

namespace kloss::detail {
namespace {

#ifdef KLOSS_HAS_KOKKOS_KERNELS
template <class Space>
class KokkosGemm final : public StagedGemm {
 public:
  explicit KokkosGemm(const Backend& backend)
      : StagedGemm(backend), space_(std::any_cast<Space>(backend.space())) {}

 private:
  /// Kokkos Kernels reaches the BLAS only if all three matrices have the same, unstrided layout.
  template <class T>
  using View =
      Kokkos::View<T**, Kokkos::LayoutRight, typename Space::device_type, Kokkos::MemoryUnmanaged>;

  static View<float> view(const Operand& operand, std::int64_t rows, std::int64_t columns) {
    if (operand.transposed) std::swap(rows, columns);
    const View<float> padded(static_cast<float*>(operand.matrix.data), rows, operand.matrix.pitch);
    return Kokkos::subview(padded, Kokkos::ALL, std::pair<std::int64_t, std::int64_t>(0, columns));
  }

  void multiply_floats(const Product& product) const override {
    const View<const float> left = view(product.left, product.rows, product.inner);
    const View<const float> right = view(product.right, product.inner, product.columns);
    KokkosBlas::gemm(
#if KOKKOS_VERSION >= 40000
        space_,
#endif
        product.left.transposed ? "T" : "N", product.right.transposed ? "T" : "N", 1.0F, left,
        right, product.accumulate ? 1.0F : 0.0F,
        view({product.result}, product.rows, product.columns));
  }

  [[maybe_unused]] Space space_;
};
#endif

}  // namespace

std::string host_blas() {
#if defined(KLOSS_HAS_KOKKOS_KERNELS) && !defined(KOKKOSKERNELS_ENABLE_TPL_BLAS)
  return "Kokkos Kernels' own loops";
#else
  return sgemm_library();
#endif
}

std::unique_ptr<Gemm> make_kokkos_gemm(const Backend& backend) {
#ifdef KLOSS_HAS_KOKKOS_KERNELS
#if defined(KLOSS_HAS_DEVICE) && !defined(KOKKOS_ENABLE_CUDA)
  if (backend.memory() == Memory::device)
    return std::make_unique<KokkosGemm<DefaultSpace>>(backend);
#endif
  if (backend.space().type() == typeid(HostSpace))
    return std::make_unique<KokkosGemm<HostSpace>>(backend);
#endif
  return make_blas_gemm(backend);
}

}  // namespace kloss::detail
