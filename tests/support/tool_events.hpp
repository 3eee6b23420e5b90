#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

namespace kloss::test {

/// What Kokkos reports to a profiling tool.
struct ToolEvents {
  std::vector<std::string> kernels;
  std::vector<std::string> chained;  ///< those of them that kloss launched itself
  std::vector<std::string> fences;
  std::vector<std::string> regions;  ///< each name as it is pushed, and "" for a pop
  std::size_t peak_bytes = 0;        ///< allocated, beyond what was at the start
};

ToolEvents record_events(const std::function<void()>& action);

}  // namespace kloss::test
