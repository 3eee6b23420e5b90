// Asynchronous copies from global to shared memory, and prefetches. They need no registers.
#pragma once

#include "backend/cuda/team.hpp"
#include "simd/wide.hpp"

// On sm_120, a copy to a cluster's memory becomes a call into the driver. CUDA 12.8 has the other.
#if CUDART_VERSION >= 12080
#define KLOSS_OWN_SHARED_MEMORY "shared::cta"
#else
#define KLOSS_OWN_SHARED_MEMORY "shared::cluster"
#endif

namespace kloss::detail {

/// One batch of a team's copies to its scratch. Ranges are whole, aligned units of 16 bytes. On
/// Hopper one instruction copies a whole range; on older GPUs every thread copies its share.
class TeamCopies {
 public:
  KLOSS_DEVICE_INLINE TeamCopies() {
#if __CUDA_ARCH__ >= 900
    if (CudaTeam::rank() != 0) return;
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async.shared::cta;" ::"r"(arrival())
                 : "memory");
#endif
  }

  KLOSS_DEVICE_INLINE void start(char* scratch, const char* source, int bytes) const {
#if __CUDA_ARCH__ >= 900
    if (CudaTeam::rank() != 0 || bytes == 0) return;
    asm volatile(
        "mbarrier.expect_tx.shared.b64 [%3], %2;"
        "cp.async.bulk." KLOSS_OWN_SHARED_MEMORY
        ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(address_of(scratch)),
        "l"(source), "r"(bytes), "r"(arrival())
        : "memory");
#else
    for (int at = CudaTeam::rank() * wide_bytes; at < bytes; at += CudaTeam::size() * wide_bytes) {
#if __CUDA_ARCH__ >= 800
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address_of(scratch + at)),
                   "l"(source + at)
                   : "memory");
#else
      *reinterpret_cast<uint4*>(scratch + at) = *reinterpret_cast<const uint4*>(source + at);
#endif
    }
#endif
  }

  /// Waits for all the copies. This is also a barrier.
  KLOSS_DEVICE_INLINE void finish() const {
#if __CUDA_ARCH__ >= 900
    if (CudaTeam::rank() == 0) {
      asm volatile(
          "{ .reg .pred done; mbarrier.arrive.shared.b64 _, [%0];"
          "again: mbarrier.try_wait.parity.shared.b64 done, [%0], 0; @!done bra again; }" ::"r"(
              arrival())
          : "memory");
    }
#elif __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    CudaTeam::barrier();
  }

 private:
  static KLOSS_DEVICE_INLINE unsigned address_of(const void* scratch) {
    return static_cast<unsigned>(__cvta_generic_to_shared(scratch));
  }

  static KLOSS_DEVICE_INLINE unsigned arrival() {
    __shared__ std::uint64_t barrier;
    return address_of(&barrier);
  }
};

/// Prefetches an address into the L2 cache.
KLOSS_DEVICE_INLINE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Prefetches a small object. The threads of one warp call this, each with its own `lane`.
template <class T>
KLOSS_DEVICE_INLINE void prefetch_object(const T& object, int lane) {
  static_assert(sizeof(T) <= CudaTeam::warp_size * alignof(T));
  if (lane < static_cast<int>(sizeof(T) / alignof(T)))
    prefetch(reinterpret_cast<const char*>(&object) + lane * alignof(T));
}

/// Prefetches the whole 16-byte units of a range, on Hopper and later GPUs.
KLOSS_DEVICE_INLINE void prefetch_range([[maybe_unused]] const char* first,
                                        [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  const int skipped = static_cast<int>(-reinterpret_cast<std::uintptr_t>(first) % wide_bytes);
  const int whole = (bytes - skipped) & -wide_bytes;
  if (whole <= 0) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first + skipped), "r"(whole));
#endif
}

}  // namespace kloss::detail
