// Products by Kokkos Kernels.
#include <dlfcn.h>

#include <filesystem>

#include "backend/space.hpp"
#include "linear/gemm/staged_gemm.hpp"

#ifdef KLOSS_HAS_KOKKOS_KERNELS
#include <KokkosBlas3_gemm.hpp>
#endif

#ifdef KOKKOSKERNELS_ENABLE_TPL_BLAS
// Only its address is used.
extern "C" [[gnu::weak]] void sgemm_();  // NOLINT(readability-identifier-naming)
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
#else
template <class Space>
class KokkosGemm final : public StagedGemm {
 public:
  using StagedGemm::StagedGemm;

  void start() override { refuse(); }

 private:
  void multiply_floats(const Product& /*product*/) const override { refuse(); }

  [[noreturn]] static void refuse() {
    throw std::invalid_argument(
        "kloss: a Linear on the host needs Kokkos Kernels, and this build has none. Put it on the "
        "GPU, pass its logits, or build kloss again with KokkosKernels_ROOT set");
  }
};
#endif

}  // namespace

std::string host_blas() {
#ifdef KOKKOSKERNELS_ENABLE_TPL_BLAS
  Dl_info library{};
  if (dladdr(reinterpret_cast<void*>(&sgemm_), &library) == 0) return "that of Kokkos Kernels";
  return std::filesystem::weakly_canonical(library.dli_fname).filename();
#elif defined(KLOSS_HAS_KOKKOS_KERNELS)
  return "Kokkos Kernels' own loops";
#else
  return "";
#endif
}

std::unique_ptr<Gemm> make_kokkos_gemm(const Backend& backend) {
#if defined(KLOSS_HAS_DEVICE) && !defined(KOKKOS_ENABLE_CUDA)
  if (backend.memory() == Memory::device)
    return std::make_unique<KokkosGemm<DefaultSpace>>(backend);
#endif
  return std::make_unique<KokkosGemm<HostSpace>>(backend);
}

}  // namespace kloss::detail
