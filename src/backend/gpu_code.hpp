// Which of a build's compiled kernels a GPU gets.
#pragma once

#include <optional>
#include <string>

namespace kloss::detail {

/// Architectures are numbers such as 90, for compute capability 9.0.
struct GpuCode {
  int architecture;
  /// Whether the driver must compile it from PTX, since the build has no machine code for the GPU.
  bool is_compiled_at_run_time;

  /// Such as "sm_90".
  std::string description() const;
};

/// `built` is a list such as "sm_80 sm_90", with PTX for its last. Empty if the GPU is too old.
std::optional<GpuCode> code_for(int gpu, const std::string& built);

}  // namespace kloss::detail
