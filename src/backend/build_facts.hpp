#pragma once

namespace kloss::detail {

/// What CMake found. A string is empty if the build lacks that dependency.
struct BuildFacts {
  const char* version;
  const char* compiler;
  const char* kokkos;
  const char* back_ends;
  const char* architecture;
  const char* cuda;
  const char* cutlass;
};

extern const BuildFacts build_facts;

}  // namespace kloss::detail
