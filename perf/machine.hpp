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
  /// `count` elements from `first`, as doubles.
  virtual std::vector<double> read(const Buffer& buffer, std::int64_t first,
                                   std::int64_t count) const = 0;

  /// Runs the steps back to back, and returns each one's seconds.
  virtual std::vector<double> time(const std::vector<Step>& steps) const = 0;
};

/// Starts Kokkos, and calls `use` with its default execution space, or its host one.
int with_machine(bool host, const std::function<int(const Machine&)>& use);

std::string kokkos_configuration();

}  // namespace kloss::perf
