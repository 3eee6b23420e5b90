#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "backend/backend.hpp"

namespace kloss::detail {

/// A context's scratch memory. Unless the caller supplies it, it grows to the largest call so far.
class Workspace {
 public:
  explicit Workspace(const Backend& backend) : backend_(backend) {}

  /// With null, the context uses its own memory again.
  void borrow(void* memory, std::size_t bytes) {
    if (memory != nullptr) release();
    borrowed_ = memory;
    borrowed_size_ = bytes;
  }

  void* reserve(std::size_t bytes) {
    if (borrowed_ != nullptr) {
      if (bytes <= borrowed_size_) return borrowed_;
      throw std::invalid_argument("kloss: this call needs " + std::to_string(bytes) +
                                  " bytes of workspace, and use_workspace gave " +
                                  std::to_string(borrowed_size_) +
                                  ". Give more, or lower the workspace budget");
    }
    const bool capturing = backend_.capturing();
    if (bytes > size_) {
      if (capturing) {
        throw std::invalid_argument(
            "kloss: this call needs " + std::to_string(bytes) + " bytes of workspace and the " +
            "context has " + std::to_string(size_) +
            ", which cannot grow during graph capture. Make the same call once before capturing");
      }
      release();
      memory_ = backend_.allocate("kloss::workspace", bytes);
      size_ = bytes;
    }
    captured_ |= capturing;
    return memory_.get();
  }

  std::size_t allocated_bytes() const { return size_ + retired_bytes_; }

 private:
  /// A graph may be replayed at any later time, so the memory that it captured is kept.
  void release() {
    if (captured_) {
      retired_.push_back(memory_);
      retired_bytes_ += size_;
    }
    memory_.reset();
    size_ = 0;
    captured_ = false;
  }

  const Backend& backend_;
  void* borrowed_ = nullptr;
  std::size_t borrowed_size_ = 0;
  std::shared_ptr<void> memory_;
  std::size_t size_ = 0;
  bool captured_ = false;
  std::vector<std::shared_ptr<void>> retired_;
  std::size_t retired_bytes_ = 0;
};

}  // namespace kloss::detail
