#include "simd/storage.hpp"
#include "sweep/host/rows.hpp"

namespace kloss::detail {

HostRows best_host_rows(Type student) {
  return with_storage(student, []<class T>(T) {
#ifdef KLOSS_HOST_COPIES
    // These tests also check that the system saves the registers. AVX2 with FMA implies F16C.
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
      return built_host_rows<HostCopy::plain, T>();
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    return avx512 ? built_host_rows<HostCopy::avx512, T>() : built_host_rows<HostCopy::avx2, T>();
#else
    return built_host_rows<HostCopy::only, T>();
#endif
  });
}

}  // namespace kloss::detail
