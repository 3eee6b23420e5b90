# Warnings for everything in this project, and the instruction set of the host's kernels.

# A switch that misses an enumerator is an error, so that a new one cannot run as another.
set(KLOSS_WARNINGS -Wall -Wextra -Wno-missing-field-initializers -Werror=switch)
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${KLOSS_WARNINGS}>")
if(KLOSS_WARNINGS_AS_ERRORS)
  add_compile_options($<$<COMPILE_LANGUAGE:C,CXX>:-Werror>)
endif()

# A target that the user, Spack or Kokkos has chosen is left alone.
get_target_property(kloss_kokkos_options Kokkos::kokkoscore INTERFACE_COMPILE_OPTIONS)
string(REGEX MATCH "-m(arch|cpu)=[A-Za-z0-9.+_-]+" kloss_host_flags "${kloss_kokkos_options}")
if(NOT kloss_host_flags AND NOT CMAKE_CROSSCOMPILING AND NOT DEFINED ENV{SPACK_TARGET_ARGS}
   AND NOT CMAKE_CXX_FLAGS MATCHES "-m(arch|cpu)=")
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-march=native KLOSS_HAS_MARCH_NATIVE)
  if(KLOSS_HAS_MARCH_NATIVE)
    set(kloss_host_flags -march=native)
  endif()
endif()
set(KLOSS_HOST_FLAGS "${kloss_host_flags}" CACHE STRING
    "Flags that choose the instruction set of the host's kernels, such as -march=x86-64-v3")
