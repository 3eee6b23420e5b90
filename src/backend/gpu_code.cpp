#include "backend/gpu_code.hpp"

#include <sstream>

namespace kloss::detail {

std::string GpuCode::description() const {
  const std::string name = "sm_" + std::to_string(architecture);
  return is_compiled_at_run_time ? "PTX of " + name + ", compiled just in time" : name;
}

std::optional<GpuCode> code_for(int gpu, const std::string& built) {
  std::optional<GpuCode> code;
  int last = 0;
  std::istringstream names(built);
  for (std::string name; names >> name;) {
    last = std::stoi(name.substr(name.find('_') + 1));
    // Machine code also runs on the later GPUs of its major version.
    if (last / 10 == gpu / 10 && last <= gpu) code = GpuCode{last, false};
  }
  // cmake/CudaArchitectures.cmake gives all from 90 on the same PTX, and likewise all from 80 on.
  const int ptx = last >= 90 ? 90 : last >= 80 ? 80 : last;
  if (!code && ptx <= gpu) code = GpuCode{ptx, true};
  return code;
}

}  // namespace kloss::detail
