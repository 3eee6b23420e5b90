#pragma once

#include <mpi.h>

#include <stdexcept>
#include <string>

namespace kloss::detail {

inline void check_mpi(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  char text[MPI_MAX_ERROR_STRING];
  int length = 0;
  const std::string reason = MPI_Error_string(status, text, &length) == MPI_SUCCESS
                                 ? std::string(text, length)
                                 : "error " + std::to_string(status);
  throw std::runtime_error(std::string("kloss: ") + call + " failed: " + reason);
}

}  // namespace kloss::detail
