find_package(benchmark 1.7 REQUIRED)

set(KLOSS_COMMIT "" CACHE STRING "The commit that the benchmarks record, if git cannot tell")
set(commit "${KLOSS_COMMIT}")
if(NOT commit AND EXISTS ${PROJECT_SOURCE_DIR}/.git)
  execute_process(COMMAND git describe --always --dirty WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
                  OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(EXISTS ${PROJECT_SOURCE_DIR}/.git/logs/HEAD)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/.git/logs/HEAD)
  endif()
endif()
if(NOT commit)
  set(commit "release ${PROJECT_VERSION}")
endif()
string(JOIN " " kokkos Kokkos ${Kokkos_VERSION} ${Kokkos_DEVICES} ${Kokkos_ARCH})
configure_file(build_facts.hpp.in generated/build_facts.hpp)

# Only machine.cpp sees Kokkos, and so nvcc.
kloss_add_plain_objects(kloss_perf_cases case.cpp chosen_columns.cpp linear_workload.cpp main.cpp stored_workload.cpp
                        workload.cpp world.cpp)
target_include_directories(kloss_perf_cases PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
target_link_libraries(kloss_perf_cases PUBLIC kloss::reference benchmark::benchmark)

add_executable(kloss_perf machine.cpp)
target_link_libraries(kloss_perf PRIVATE kloss_perf_cases kloss::kloss ${KLOSS_KOKKOS_KERNELS})
if(KLOSS_KOKKOS_KERNELS)
  target_compile_definitions(kloss_perf PRIVATE KLOSS_HAS_KOKKOS_KERNELS)
endif()
if(KLOSS_HAS_CUDA)
  target_link_libraries(kloss_perf PRIVATE CUDA::cublas)
endif()

install(TARGETS kloss_perf)
install(PROGRAMS report.py TYPE BIN RENAME kloss_perf_report)
install(FILES slurm.sh DESTINATION ${CMAKE_INSTALL_DATADIR}/kloss)

# These time nothing that matters: the program fails if a case differs from the reference.
if(KLOSS_BUILD_TESTS)
  set(small --samples=1 --rows=24 --vocab=333 --loss=ce_z_smooth,ce_kl_t2,jsd --type=f32,bf16
            --verb=fused,forward,split,keep --hidden=0,16 --dropped=0,50)
  add_test(NAME Perf.ChecksEachKindOfCase COMMAND kloss_perf ${small})
  add_test(NAME Perf.ChecksChosenColumns COMMAND kloss_perf --samples=1 --rows=24 --vocab=333 --top=5
           --loss=forward_kl,score --verb=fused,keep --hidden=0,16)
  add_test(NAME Perf.ChecksATopK COMMAND kloss_perf --samples=1 --rows=24 --vocab=333 --top=5
           --loss=top_k --verb=forward --hidden=0,16)
  add_test(NAME Perf.RefusesTasksThatAreNotOneJob COMMAND kloss_perf ${small})
  set_tests_properties(Perf.RefusesTasksThatAreNotOneJob PROPERTIES
                       ENVIRONMENT SLURM_STEP_NUM_TASKS=2 PASS_REGULAR_EXPRESSION "2 tasks are not one MPI job")
  if(KLOSS_HAS_MPI)
    kloss_add_mpi_test(Perf.ChecksShardedCases 3 kloss_perf ${small} --transport=mpi)
  endif()
endif()
