find_package(benchmark 1.7 REQUIRED)

# Only machine.cpp sees Kokkos, and so nvcc.
add_library(kloss_perf_cases OBJECT case.cpp main.cpp workload.cpp)
target_include_directories(kloss_perf_cases PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(kloss_perf_cases PUBLIC kloss::reference benchmark::benchmark)

add_executable(kloss_perf machine.cpp)
target_link_libraries(kloss_perf PRIVATE kloss_perf_cases kloss::kloss)
string(REPLACE ";" "+" devices "${Kokkos_DEVICES}")
target_compile_definitions(kloss_perf PRIVATE
  KLOSS_KOKKOS_CONFIGURATION="Kokkos ${Kokkos_VERSION} ${devices}")
