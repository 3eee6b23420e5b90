#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace kloss::detail {

/// Hands out consecutive parts of a workspace. Given no memory, it only counts bytes, so the same
/// code lays out a call's workspace and finds its size.
class Arena {
 public:
  /// Suits 16-byte accesses, and cuBLAS's fastest kernels.
  static constexpr std::size_t alignment = 256;

  /// `memory` may have any alignment: the count includes room to reach the next boundary.
  explicit Arena(void* memory = nullptr)
      : memory_(static_cast<char*>(memory) +
                -reinterpret_cast<std::uintptr_t>(memory) % alignment) {}

  template <class T>
  T* take(std::int64_t count) {
    char* part = memory_ == nullptr ? nullptr : memory_ + used_;
    used_ += (count * sizeof(T) + alignment - 1) / alignment * alignment;
    return reinterpret_cast<T*>(part);
  }

  /// A copy of an arena hands out the same memory, for use at another time. This joins the two.
  void cover(const Arena& copy) { used_ = std::max(used_, copy.used_); }

  std::size_t used() const { return used_ + alignment; }

 private:
  char* memory_;
  std::size_t used_ = 0;
};

}  // namespace kloss::detail
