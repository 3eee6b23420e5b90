# Sets KLOSS_HAS_CUTLASS. The epilogue GEMM needs CUTLASS's headers, and 90 among the architectures.
# AUTO uses them if they are found; ON requires them.

set(KLOSS_ENABLE_CUTLASS AUTO CACHE STRING "Build the epilogue GEMM for Hopper: ON, OFF or AUTO")

set(KLOSS_HAS_CUTLASS OFF)
if(KLOSS_ENABLE_CUTLASS AND KLOSS_HAS_CUDA AND 90 IN_LIST KLOSS_ARCHITECTURES)
  find_package(CUTLASS 4 QUIET MODULE) # 4.1 calls itself 4.0
  if(CUTLASS_FOUND)
    set(KLOSS_HAS_CUTLASS ON)
    set(KLOSS_CUTLASS_VERSION ${CUTLASS_VERSION})
    if(NOT CMAKE_CUDA_COMPILER)
      set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
    endif()
    if(NOT CMAKE_CUDA_HOST_COMPILER AND NOT CMAKE_CXX_COMPILER MATCHES "nvcc_wrapper")
      set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
    endif()
    enable_language(CUDA)
    # CMake knows this flag only from 3.25.2.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  endif()
endif()
if(KLOSS_ENABLE_CUTLASS AND NOT KLOSS_ENABLE_CUTLASS STREQUAL "AUTO" AND NOT KLOSS_HAS_CUTLASS)
  message(FATAL_ERROR "KLOSS_ENABLE_CUTLASS needs a Kokkos with CUDA, 90 in KLOSS_CUDA_ARCHITECTURES, and CUTLASS 4.1 "
                      "or later under CUTLASS_ROOT. This build has ${Kokkos_DEVICES} ${KLOSS_ARCHITECTURES}.")
endif()
message(STATUS "kloss epilogue GEMM: CUTLASS ${KLOSS_HAS_CUTLASS}")

function(kloss_use_cutlass target)
  target_include_directories(${target} SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY None CUDA_STANDARD 20 CUDA_EXTENSIONS OFF)
  target_compile_options(${target} PRIVATE -gencode=arch=compute_90a,code=sm_90a --expt-relaxed-constexpr)
  # CUTLASS's assertions would stall its tensor cores.
  target_compile_definitions(${target} PRIVATE NDEBUG)
endfunction()
