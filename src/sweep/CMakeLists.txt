# The team kernels, and the portable producer's. The host runs them only in tests, and would take
# minutes to optimise them fully.
# nvcc applies this level to host code alone; other compilers for devices would not.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" OR NOT Kokkos_DEVICES MATCHES "CUDA|HIP|SYCL")
  string(REPLACE -O3 -O1 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
endif()

foreach(student float bfloat16 float16)
  kloss_add_part(kloss_team_${student} team_kernels.cpp)
  target_compile_definitions(kloss_team_${student} PRIVATE KLOSS_STUDENT=${student})
  target_compile_options(kloss_team_${student} PRIVATE ${KLOSS_KERNEL_FLAGS})
  kloss_use_kokkos(kloss_team_${student})
endforeach()

kloss_add_part(kloss_portable_producer ../linear/producer/portable_kernels.cpp)
target_compile_options(kloss_portable_producer PRIVATE ${KLOSS_KERNEL_FLAGS})
kloss_use_kokkos(kloss_portable_producer)
