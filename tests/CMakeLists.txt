find_package(GTest 1.12 REQUIRED)
include(GoogleTest)

# Most tests reach the back ends through support/machine.hpp. They are compiled without Kokkos, and
# so never by nvcc.
function(kloss_add_test_objects name)
  kloss_add_plain_objects(${name} ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${name} PRIVATE kloss::reference GTest::gtest)
  target_compile_options(${name} PRIVATE $<$<CONFIG:Release>:-O1>)
endfunction()

kloss_add_test_objects(kloss_test_helpers support/compare.cpp support/guarded_array.cpp support/inside.cpp
  support/known_answers.cpp support/random_ids.cpp support/random_problem.cpp support/stored_problem.cpp)
add_library(kloss_test_support STATIC support/machine.cpp $<TARGET_OBJECTS:kloss_test_helpers>)
target_include_directories(kloss_test_support PUBLIC .)
target_link_libraries(kloss_test_support PUBLIC kloss::kloss kloss::reference GTest::gtest)

kloss_add_test_objects(kloss_plain_tests support/main.cpp among_test.cpp any_gpu_test.cpp chosen_test.cpp class_weights_test.cpp context_test.cpp
  data_errors_test.cpp distances_test.cpp distillation_test.cpp exponentials_test.cpp half_test.cpp hard_rows_test.cpp hostile_test.cpp known_answers_test.cpp
  linear_test.cpp random_test.cpp reference_test.cpp refusal_test.cpp repeatability_test.cpp rescale_test.cpp
  skipping_test.cpp statistics_test.cpp sure_rows_test.cpp teams_test.cpp token_loss_test.cpp workspace_test.cpp)
add_executable(kloss_tests runtime_test.cpp $<TARGET_OBJECTS:kloss_plain_tests>)
if("CUDA" IN_LIST Kokkos_DEVICES)
  target_sources(kloss_tests PRIVATE cuda_test.cpp)
endif()
target_link_libraries(kloss_tests PRIVATE kloss_test_support)

set(CMAKE_GTEST_DISCOVER_TESTS_DISCOVERY_MODE PRE_TEST)
# Threads that spin while they wait would make `ctest -j` a hundred times slower.
gtest_discover_tests(kloss_tests NO_PRETTY_VALUES DISCOVERY_TIMEOUT 60 TEST_FILTER -HostTeams.*
                     PROPERTIES TIMEOUT 600 ENVIRONMENT OMP_WAIT_POLICY=passive)
if("OPENMP" IN_LIST Kokkos_DEVICES)
  add_test(NAME HostTeams.OfSeveralThreads COMMAND kloss_tests --gtest_filter=HostTeams.*)
  set_tests_properties(HostTeams.OfSeveralThreads PROPERTIES TIMEOUT 600 PROCESSORS 4
                       ENVIRONMENT "OMP_NUM_THREADS=4;OMP_WAIT_POLICY=passive")
endif()

add_test(NAME Dispatch.DoesNotCompileWithoutACase
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/dispatch_test.sh ${CMAKE_CXX_COMPILER} ${KLOSS_WARNINGS})

add_library(kloss_column_major OBJECT EXCLUDE_FROM_ALL column_major_view.cpp)
target_include_directories(kloss_column_major PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(kloss_column_major PRIVATE KLOSS_TEST_COLUMN_MAJOR)
target_link_libraries(kloss_column_major PRIVATE Kokkos::kokkos)
add_test(NAME Views.DoNotCompileIfColumnMajor
         COMMAND ${CMAKE_COMMAND} --build ${CMAKE_BINARY_DIR} --target kloss_column_major)
set_tests_properties(Views.DoNotCompileIfColumnMajor PROPERTIES PASS_REGULAR_EXPRESSION "Declare the view")

add_test(NAME Repeatability.AnyThreadCountGivesTheSameBits
         COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:kloss_tests>
                 -P ${CMAKE_CURRENT_SOURCE_DIR}/thread_counts.cmake)

find_program(KLOSS_QEMU qemu-x86_64)
if(KLOSS_QEMU AND TARGET kloss_host_plain_float AND NOT KLOSS_HAS_CUDA)
  add_test(NAME HostKernels.RunOnOlderProcessors
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/older_processors_test.sh ${KLOSS_QEMU} $<TARGET_FILE:kloss_tests>)
endif()

add_test(NAME Package.IsBuiltForThisMachinesGpus COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/present_gpus_test.sh)

add_test(NAME Package.HasEachOptionOfTheSpackRecipe
         COMMAND ${CMAKE_COMMAND} -DBUILD=${CMAKE_BINARY_DIR}
                 -DRECIPE=${PROJECT_SOURCE_DIR}/cmake/spack_repo/kloss/packages/kloss/package.py
                 -P ${CMAKE_CURRENT_SOURCE_DIR}/spack_recipe.cmake)

# A program of its own, in which nothing else has started Kokkos.
add_executable(kloss_c_tests c_api_test.cpp)
target_link_libraries(kloss_c_tests PRIVATE kloss::c kloss::reference GTest::gtest_main)
gtest_discover_tests(kloss_c_tests DISCOVERY_TIMEOUT 60)

if(KLOSS_HAS_CUDA)
  # The second has the driver refuse all of the build's kernels, as it would for another GPU's.
  foreach(test WorksOnTheHostWithoutAGpu WorksOnTheHostBesideAGpuThatDoesNotFit)
    add_test(NAME CApi.${test} COMMAND kloss_c_tests --gtest_filter=CApi.Rescales)
  endforeach()
  set_tests_properties(CApi.WorksOnTheHostWithoutAGpu PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES=-1)
  set_tests_properties(CApi.WorksOnTheHostBesideAGpuThatDoesNotFit PROPERTIES
                       ENVIRONMENT "CUDA_FORCE_PTX_JIT=1;CUDA_DISABLE_PTX_JIT=1")
endif()

# Each public header compiles alone.
file(GLOB headers RELATIVE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/include/kloss/*)
foreach(header ${headers})
  if((header MATCHES "mpi" AND NOT KLOSS_HAS_MPI) OR (header MATCHES "nccl" AND NOT KLOSS_HAS_NCCL))
    continue()
  endif()
  file(CONFIGURE OUTPUT alone/${header}.cpp CONTENT "#include <${header}>\n")
  list(APPEND alone ${CMAKE_CURRENT_BINARY_DIR}/alone/${header}.cpp)
endforeach()
kloss_add_plain_objects(kloss_headers_alone ${alone})

if(KLOSS_BUILD_PERF)
  add_test(NAME Perf.TakesEachDocumentedFlag
           COMMAND kloss_perf --host --samples=1 --loss=ce,soft_ce --rows=8 --vocab=40 --type=f16
                   --verb=fused_out --hidden=8 --logits=rounded --budget=1 --dropped=10
                   --transport=self --schedule=portable --launch=calls)
endif()

if(KLOSS_BUILD_EXAMPLES)
  set(launcher "")
  if(KLOSS_HAS_MPI)
    set(launcher ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 3 ${MPIEXEC_PREFLAGS})
  endif()
  add_test(NAME Example.next_word COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/demo_test.sh $<TARGET_FILE:next_word> ${launcher})
  set_tests_properties(Example.next_word PROPERTIES TIMEOUT 300 ENVIRONMENT "${KLOSS_MPI_TEST_ENVIRONMENT}")

  if(KLOSS_HAS_NCCL AND KLOSS_HAS_MPI)
    kloss_add_mpi_test(Example.sharded_head 1 sharded_head)
  elseif(KLOSS_HAS_MPI)
    kloss_add_mpi_test(Example.sharded_head 3 sharded_head)
  endif()

  add_test(NAME Package.ServesTheExamplesAfterAMove
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package_test.sh ${PROJECT_BINARY_DIR} -G ${CMAKE_GENERATOR})
  set_tests_properties(Package.ServesTheExamplesAfterAMove PROPERTIES ENVIRONMENT CXX=${CMAKE_CXX_COMPILER})
endif()

if(KLOSS_HAS_MPI)
  add_subdirectory(ranks)
endif()
