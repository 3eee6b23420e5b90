# Only the files that launch kernels see Kokkos. In a CUDA build, Kokkos sends those to nvcc, and the
# rest to the host compiler, which is many times faster.

# Adds objects that are compiled once, and linked into kloss::kloss, kloss::c and the Python module.
function(kloss_add_part name)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  set_property(GLOBAL APPEND PROPERTY KLOSS_OBJECTS $<TARGET_OBJECTS:${name}>)
endfunction()

list(JOIN Kokkos_ARCH " " architecture)
if(KLOSS_HAS_CUDA)
  list(TRANSFORM KLOSS_ARCHITECTURES PREPEND sm_ OUTPUT_VARIABLE architecture)
  list(JOIN architecture " " architecture)
endif()
list(JOIN Kokkos_DEVICES " " back_ends)
configure_file(backend/build_facts.cpp.in build_facts.cpp @ONLY)

kloss_add_part(kloss_plain ${CMAKE_CURRENT_BINARY_DIR}/build_facts.cpp
  api/call.cpp api/compact_form.cpp api/engine.cpp api/kloss.cpp api/plan.cpp api/skipping.cpp
  api/checks/agreement.cpp api/checks/check_fields.cpp api/checks/checker.cpp api/checks/error_report.cpp
  linear/blocking.cpp linear/blocks.cpp linear/choice.cpp linear/head_loop.cpp linear/layer_gradient.cpp linear/row_loop.cpp
  linear/deferred_weight.cpp linear/skipping/idle_rows.cpp linear/sparse/long_rows.cpp linear/sparse/sparse_head.cpp
  linear/stored/distances.cpp linear/stored/exponentials.cpp linear/stored/logits.cpp linear/stored/source.cpp
  linear/producer/portable.cpp linear/producer/tiles.cpp linear/gemm/blas_gemm.cpp linear/gemm/staged_gemm.cpp
  backend/gpu_code.cpp sweep/schedule.cpp sweep/single_read_plan.cpp sweep/sweeper.cpp sweep/host/dispatch.cpp chosen/chosen_steps.cpp rows/merger.cpp)
if(KLOSS_HAS_CUDA)
  target_sources(kloss_plain PRIVATE linear/gemm/cublas_gemm.cpp)
  target_link_libraries(kloss_plain PRIVATE CUDA::cublasLt)
  target_compile_definitions(kloss_plain PRIVATE KLOSS_HAS_CUBLAS)
endif()
# The transports are parts of their own. The other parts then have the same flags in pip's build, which has no
# transport, so a compiler cache serves both builds.
if(KLOSS_HAS_MPI)
  kloss_add_part(kloss_mpi comm/mpi.cpp)
  kloss_use_transports(kloss_mpi)
endif()
if(KLOSS_HAS_NCCL)
  kloss_add_part(kloss_nccl comm/nccl.cpp)
  kloss_use_transports(kloss_nccl)
endif()

kloss_add_part(kloss_kernels launches.cpp linear/sparse/launches.cpp api/standalone.cpp
  backend/backend.cpp backend/bare_host.cpp)
kloss_use_kokkos(kloss_kernels)
if(KLOSS_HAS_CUDA)
  target_sources(kloss_kernels PRIVATE backend/cuda/gpu.cpp)
endif()
set_property(SOURCE launches.cpp linear/sparse/launches.cpp PROPERTY COMPILE_OPTIONS ${KLOSS_KERNEL_FLAGS})

kloss_add_part(kloss_kokkos_gemm linear/gemm/kokkos_gemm.cpp)
target_link_libraries(kloss_kokkos_gemm PRIVATE ${KLOSS_KOKKOS_KERNELS})
kloss_use_kokkos(kloss_kokkos_gemm)
if(KLOSS_KOKKOS_KERNELS)
  target_compile_definitions(kloss_kokkos_gemm PRIVATE KLOSS_HAS_KOKKOS_KERNELS)
endif()

if(KLOSS_HAS_CUTLASS)
  kloss_add_part(kloss_hopper linear/hopper/producer.cu linear/hopper/gemm.cu)
  kloss_use_cutlass(kloss_hopper)
  target_compile_definitions(kloss_plain PRIVATE KLOSS_HAS_CUTLASS)
endif()

add_subdirectory(sweep)
include(${PROJECT_SOURCE_DIR}/cmake/HostKernels.cmake)

# `scope` is that of the dependencies which the public C++ headers expose.
function(kloss_embed target scope)
  get_property(objects GLOBAL PROPERTY KLOSS_OBJECTS)
  target_sources(${target} PRIVATE ${objects})
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE CXX)
  add_dependencies(${target} kloss_host_kernels)
  target_link_libraries(${target} PRIVATE ${KLOSS_KOKKOS_KERNELS} ${CMAKE_DL_LIBS} ${scope} Kokkos::kokkos ${KLOSS_TRANSPORTS})
  if(KLOSS_HAS_CUDA)
    target_link_libraries(${target} PRIVATE CUDA::cublasLt)
  endif()
endfunction()

add_library(kloss)
add_library(kloss::kloss ALIAS kloss)
kloss_embed(kloss PUBLIC)
target_compile_features(kloss PUBLIC cxx_std_20)
target_compile_definitions(kloss INTERFACE ${KLOSS_TRANSPORT_DEFINITIONS})

kloss_add_plain_objects(kloss_c_objects api/c/c_api.cpp)
target_include_directories(kloss_c_objects PRIVATE .)
add_library(kloss_c SHARED $<TARGET_OBJECTS:kloss_c_objects>)
add_library(kloss::c ALIAS kloss_c)
kloss_embed(kloss_c PRIVATE)
set_target_properties(kloss_c PROPERTIES EXPORT_NAME c)
if(NOT APPLE)
  # It registers a function to run at exit, so it must stay loaded.
  target_link_options(kloss_c PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/api/c/c_api.map
                      LINKER:-z,nodelete)
  if(KLOSS_HAS_CUDA)
    # A program must link on a machine without the GPU's driver, such as a login node.
    target_link_options(kloss_c INTERFACE LINKER:--allow-shlib-undefined)
  endif()
endif()

foreach(target kloss kloss_c)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
endforeach()
# Programs are compatible by source only, so none loads another version.
set_target_properties(kloss_c PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
set_target_properties(kloss PROPERTIES SOVERSION ${PROJECT_VERSION})
