// The CUDA driver's functions and contexts. Kokkos makes a device's primary context current
// whenever it calls CUDA, which replaces a caller's green context. These helpers put that back.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <vector>

#include "backend/cuda/status.hpp"

namespace kloss::detail {

/// Null if the driver lacks the function. Green contexts need CUDA 12.5 here.
inline void* driver_function([[maybe_unused]] const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  int version = 0;
  check_cuda(cudaDriverGetVersion(&version), "cudaDriverGetVersion");
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, std::min(version, CUDA_VERSION),
                                              cudaEnableDefault),
             "cudaGetDriverEntryPointByVersion");
#endif
  return function;
}

/// Calls a function of the driver. The value is false if the function is missing or fails.
#define KLOSS_ASK_DRIVER(function, ...)                                                          \
  [&] {                                                                                          \
    static const auto found = reinterpret_cast<decltype(function)*>(driver_function(#function)); \
    return found != nullptr && found(__VA_ARGS__) == CUDA_SUCCESS;                               \
  }()

inline CUcontext current_context() {
  CUcontext context = nullptr;
  KLOSS_ASK_DRIVER(cuCtxGetCurrent, &context);
  return context;
}

inline void restore_context(CUcontext context) {
  if (context != nullptr && context != current_context())
    KLOSS_ASK_DRIVER(cuCtxSetCurrent, context);
}

/// Whether `current`, this thread's context, is one of `device` but not its primary one.
inline bool is_secondary_context(CUcontext current, int device) {
  // Every call asks, and finding out takes microseconds.
  thread_local CUcontext known_primary = nullptr;
  int current_device = -1;
  if (current == nullptr || current == known_primary ||
      cudaGetDevice(&current_device) != cudaSuccess || current_device != device)
    return false;
  check_cuda(cudaSetDevice(device), "cudaSetDevice");
  known_primary = current_context();
  restore_context(current);
  return current != known_primary;
}

/// Restores the thread's stack of contexts, onto which Kokkos pushes one for each new instance.
class ContextStackGuard {
 public:
  ContextStackGuard() : stack_(pop_all()) { push_all(); }
  ContextStackGuard(const ContextStackGuard&) = delete;
  ~ContextStackGuard() {
    if (stack_.empty()) return;
    pop_all();
    push_all();
  }

 private:
  static std::vector<CUcontext> pop_all() {
    std::vector<CUcontext> stack;
    CUcontext top = nullptr;
    while (current_context() != nullptr && KLOSS_ASK_DRIVER(cuCtxPopCurrent, &top))
      stack.insert(stack.begin(), top);
    return stack;
  }

  void push_all() const {
    for (CUcontext context : stack_) KLOSS_ASK_DRIVER(cuCtxPushCurrent, context);
  }

  std::vector<CUcontext> stack_;
};

}  // namespace kloss::detail
