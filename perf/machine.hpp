// Everything that the benchmarks ask of Kokkos.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kloss/kloss.hpp"

namespace kloss::perf {

struct Buffer {
  Output array;
  std::shared_ptr<void> owner;

  std::size_t bytes() const;
  /// Rows and columns of a matrix, or elements of a vector.
  Output part(std::int64_t row, std::int64_t rows, std::int64_t column = 0,
              std::int64_t columns = 1) const;
};

using Step = std::function<void()>;

class Machine {
 public:
  virtual ~Machine() = default;

  virtual Memory memory() const = 0;
  virtual Context context(const ContextOptions& options) const = 0;

  /// Packed, with up to two extents.
  virtual Buffer allocate(Type type, const std::vector<std::int64_t>& shape) const = 0;
  /// Roughly normal values around 0; or, for int64, uniform ones below `spread`.
  virtual void randomise(const Buffer& buffer, std::uint64_t seed, float spread) const = 0;
  /// As fast as the machine copies: the floor of a sweep.
  virtual void copy(const Buffer& target, const Buffer& source) const = 0;
  /// result = left * right, unchunked, by the machine's BLAS: the floor of a linear source.
  /// `transposes` has an N or a T for each operand. The host takes float32 only.
  virtual void multiply(const char* transposes, const Buffer& left, const Buffer& right,
                        const Buffer& result, bool tf32) const = 0;

  /// Both are row-major.
  virtual std::vector<double> read(const Output& part) const = 0;
  virtual void write(const Output& part, const std::vector<double>& values) const = 0;

  /// Notes when the work queued so far ends.
  virtual void mark() const = 0;
  /// Waits, and returns the seconds between the marks since it was last called.
  virtual std::vector<double> laps() const = 0;
  /// Captures `step` in a CUDA graph, and returns its replay.
  virtual Step record(const Step& step) const = 0;
};

/// Starts Kokkos, which gives each rank of a node its own GPU, and calls `use` with the default
/// execution space, or the host's.
int with_machine(bool host, const std::function<int(const Machine&)>& use);

}  // namespace kloss::perf
