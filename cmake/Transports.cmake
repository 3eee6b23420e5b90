# Sets KLOSS_HAS_MPI and KLOSS_HAS_NCCL, and lists their targets and definitions in KLOSS_TRANSPORTS
# and KLOSS_TRANSPORT_DEFINITIONS. AUTO uses a transport if it is found; ON requires it.

set(KLOSS_ENABLE_MPI AUTO CACHE STRING "Build the MPI communicator: ON, OFF or AUTO")
set(KLOSS_ENABLE_NCCL AUTO CACHE STRING "Build the NCCL communicator: ON, OFF or AUTO")

set(KLOSS_TRANSPORTS "")
set(KLOSS_TRANSPORT_DEFINITIONS "")

set(KLOSS_HAS_MPI OFF)
if(KLOSS_ENABLE_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  if(KLOSS_ENABLE_MPI STREQUAL "AUTO")
    find_package(MPI QUIET COMPONENTS CXX)
  else()
    find_package(MPI REQUIRED COMPONENTS CXX)
  endif()
  if(MPI_CXX_FOUND)
    set(KLOSS_HAS_MPI ON)
    list(APPEND KLOSS_TRANSPORTS MPI::MPI_CXX)
    list(APPEND KLOSS_TRANSPORT_DEFINITIONS KLOSS_HAS_MPI)
  endif()
endif()

set(KLOSS_HAS_NCCL OFF)
if(KLOSS_ENABLE_NCCL AND KLOSS_HAS_CUDA)
  if(KLOSS_ENABLE_NCCL STREQUAL "AUTO")
    find_package(NCCL 2.14 QUIET)
  else()
    find_package(NCCL 2.14 REQUIRED)
  endif()
  if(NCCL_FOUND)
    set(KLOSS_HAS_NCCL ON)
    list(APPEND KLOSS_TRANSPORTS NCCL::nccl)
    list(APPEND KLOSS_TRANSPORT_DEFINITIONS KLOSS_HAS_NCCL)
  endif()
elseif(KLOSS_ENABLE_NCCL AND NOT KLOSS_ENABLE_NCCL STREQUAL "AUTO")
  message(FATAL_ERROR "KLOSS_ENABLE_NCCL needs a Kokkos with CUDA; this one has ${Kokkos_DEVICES}.")
endif()
message(STATUS "kloss transports: MPI ${KLOSS_HAS_MPI}, NCCL ${KLOSS_HAS_NCCL}")

function(kloss_use_transports target)
  target_compile_definitions(${target} PRIVATE ${KLOSS_TRANSPORT_DEFINITIONS})
  target_link_libraries(${target} PRIVATE ${KLOSS_TRANSPORTS})
endfunction()

# Runs `target` on `ranks` ranks of one thread each, even as root and on fewer cores than that.
set(KLOSS_MPI_TEST_ENVIRONMENT OMP_NUM_THREADS=1 OMP_PROC_BIND=false
    LSAN_OPTIONS=detect_leaks=0 # MPI itself leaks
    OMPI_ALLOW_RUN_AS_ROOT=1
    OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
    PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe)
function(kloss_add_mpi_test name ranks target)
  add_test(NAME ${name} COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks}
           ${MPIEXEC_PREFLAGS} $<TARGET_FILE:${target}> ${MPIEXEC_POSTFLAGS} ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300 PROCESSORS ${ranks}
                       ENVIRONMENT "${KLOSS_MPI_TEST_ENVIRONMENT}")
endfunction()
