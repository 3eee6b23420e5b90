// Kokkos lists the GPUs in use in static maps that it does not lock. A GPU's first instance adds to
// them, and making another instance, allocating and freeing read them.
#pragma once

#include <shared_mutex>

namespace kloss::detail {

/// Readers share it, since freeing waits for a GPU, and so perhaps for another thread's collective.
inline std::shared_mutex& kokkos_statics() {
  static auto* const mutex = new std::shared_mutex;  // contexts may outlive static objects
  return *mutex;
}

}  // namespace kloss::detail
