# Only the files that launch kernels see Kokkos. In a CUDA build, Kokkos sends those to nvcc, and the
# rest to the host compiler, which is many times faster.

add_library(kloss api/kloss.cpp)
add_library(kloss::kloss ALIAS kloss)
target_compile_features(kloss PUBLIC cxx_std_20)
target_include_directories(kloss PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE .)
target_link_libraries(kloss PUBLIC Kokkos::kokkos PRIVATE Kokkos::kokkoskernels)

function(kloss_add_part name)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/include .)
  target_sources(kloss PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

kloss_add_part(kloss_plain
  api/agreement.cpp api/call.cpp api/call_layout.cpp api/checker.cpp api/engine.cpp
  api/linear_check.cpp api/objective_check.cpp api/summary.cpp
  linear/blocked_sweep.cpp linear/blocking.cpp linear/layer_gradient.cpp linear/row_order.cpp
  linear/source.cpp linear/staged_gemm.cpp
  sweep/sweeper.cpp)

if(KLOSS_HAS_CUDA)
  target_sources(kloss_plain PRIVATE linear/cublas_gemm.cpp)
  target_link_libraries(kloss_plain PRIVATE CUDA::cublas)
  target_link_libraries(kloss PRIVATE CUDA::cublas CUDA::cudart)
endif()
if(KLOSS_HAS_MPI)
  target_sources(kloss_plain PRIVATE comm/mpi.cpp)
  target_link_libraries(kloss_plain PRIVATE MPI::MPI_CXX)
  target_compile_definitions(kloss_plain PRIVATE KLOSS_HAS_MPI)
  target_link_libraries(kloss PUBLIC MPI::MPI_CXX)
  target_compile_definitions(kloss PUBLIC KLOSS_HAS_MPI)
endif()
if(KLOSS_HAS_NCCL)
  target_sources(kloss_plain PRIVATE comm/nccl.cpp)
  target_link_libraries(kloss_plain PRIVATE NCCL::nccl)
  target_link_libraries(kloss PUBLIC NCCL::nccl)
  target_compile_definitions(kloss PUBLIC KLOSS_HAS_NCCL)
endif()

kloss_add_part(kloss_kernels linear/kokkos_gemm.cpp sweep/backend.cpp)
target_link_libraries(kloss_kernels PRIVATE Kokkos::kokkoskernels Kokkos::kokkos)

separate_arguments(host_flags NATIVE_COMMAND "${KLOSS_HOST_FLAGS}")
if(CMAKE_CXX_COMPILER MATCHES "nvcc_wrapper")
  list(APPEND host_flags --host-only)
endif()
foreach(student float bfloat16 float16)
  kloss_add_part(kloss_team_${student} sweep/team_kernels.cpp)
  target_compile_definitions(kloss_team_${student} PRIVATE KLOSS_STUDENT=${student})
  target_link_libraries(kloss_team_${student} PRIVATE Kokkos::kokkos)

  kloss_add_part(kloss_host_${student} sweep/host_rows.cpp)
  target_compile_definitions(kloss_host_${student} PRIVATE KLOSS_STUDENT=${student} KLOSS_HOST_VECTORS)
  target_compile_options(kloss_host_${student} PRIVATE ${host_flags} -ffp-contract=fast -Wno-psabi)
endforeach()
