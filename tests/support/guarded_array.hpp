#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "kloss/kloss.hpp"
#include "kloss/reference.hpp"

namespace kloss::test {

reference::Format format_of(Type type);

/// Where an array lies in its allocation, in elements.
struct Placement {
  int offset = 0;  ///< past an aligned address
  int gap = 0;     ///< between rows, or between a vector's elements
  /// Without, the allocation ends with the array, and a memory checker sees any read past it.
  bool guard_end = true;
};

/// An array with sentinels before it, after it and between its rows. Unwritten elements hold the
/// sentinel too, which reads as a huge number or NaN.
class GuardedArray {
 public:
  GuardedArray() = default;
  /// `shape` has 0, 1 or 2 extents. `values` is row-major, or empty.
  GuardedArray(Memory memory, Type type, const std::vector<std::size_t>& shape,
               const std::vector<double>& values = {}, const Placement& placement = {});

  explicit operator bool() const { return static_cast<bool>(array_); }
  const Output& array() const { return array_; }

  /// Fails the test if a sentinel has changed.
  std::vector<double> read() const;
  /// Whether every byte is as it was made.
  bool untouched() const { return current() == initial_; }

 private:
  std::vector<char> current() const;
  std::size_t byte_of(std::size_t index) const;

  Output array_;
  std::shared_ptr<char> memory_;
  std::vector<char> initial_;
  std::size_t count_ = 0;
  std::size_t first_ = 0;
};

}  // namespace kloss::test
