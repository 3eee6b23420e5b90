# Defines Kokkos::kokkos, and names Kokkos Kernels' target in KLOSS_KOKKOS_KERNELS. A build with CUDA
# may lack the second. They come from the first of:
#   1. the source trees named by KLOSS_KOKKOS_SOURCE_DIR and KLOSS_KOKKOS_KERNELS_SOURCE_DIR;
#   2. installed packages that find_package sees;
#   3. the distribution's trilinos source package, on Debian and Ubuntu.
# Sources are built once, for the host, into KLOSS_CACHE_DIR.

set(KLOSS_KOKKOS_SOURCE_DIR "" CACHE PATH "A Kokkos source tree to build and use")
set(KLOSS_KOKKOS_KERNELS_SOURCE_DIR "" CACHE PATH "A Kokkos Kernels source tree to build and use")
set(KLOSS_KOKKOS_OPTIONS "" CACHE STRING "More CMake options for those two builds, as a list")
if(DEFINED ENV{XDG_CACHE_HOME})
  set(kloss_default_cache "$ENV{XDG_CACHE_HOME}/kloss")
elseif(DEFINED ENV{HOME})
  set(kloss_default_cache "$ENV{HOME}/.cache/kloss")
else()
  set(kloss_default_cache "${PROJECT_BINARY_DIR}/cache")
endif()
set(KLOSS_CACHE_DIR "${kloss_default_cache}" CACHE PATH "Where Kokkos is built when none is installed")

function(kloss_build_dependency name source prefix)
  message(STATUS "Building ${name} into ${prefix}")
  cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
  set(binary "${prefix}/build")
  set(log "${prefix}/${name}.log")
  file(REMOVE_RECURSE "${binary}")
  file(MAKE_DIRECTORY "${prefix}")
  execute_process(
    COMMAND "${CMAKE_COMMAND}" -S "${source}" -B "${binary}" -G "${CMAKE_GENERATOR}"
            -DCMAKE_BUILD_TYPE=Release -DCMAKE_POSITION_INDEPENDENT_CODE=ON
            -DCMAKE_POLICY_VERSION_MINIMUM=3.10 -DCMAKE_INSTALL_LIBDIR=lib
            "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}" "-DCMAKE_INSTALL_PREFIX=${prefix}"
            "-DCMAKE_PREFIX_PATH=${prefix}" -DBUILD_SHARED_LIBS=${BUILD_SHARED_LIBS}
            -DCMAKE_INSTALL_RPATH=$ORIGIN ${ARGN} ${KLOSS_KOKKOS_OPTIONS}
    OUTPUT_FILE "${log}" ERROR_FILE "${log}" RESULT_VARIABLE failed)
  if(failed)
    file(READ "${log}" output)
    message(FATAL_ERROR "${name} could not be configured:\n${output}")
  endif()
  execute_process(COMMAND "${CMAKE_COMMAND}" --build "${binary}" --parallel ${cores}
                  COMMAND_ERROR_IS_FATAL ANY)
  execute_process(COMMAND "${CMAKE_COMMAND}" --install "${binary}" OUTPUT_QUIET
                  COMMAND_ERROR_IS_FATAL ANY)
  file(REMOVE_RECURSE "${binary}")
endfunction()

function(kloss_download_kokkos directory)
  if(EXISTS "${directory}/kokkos-kernels/CMakeLists.txt")
    return()
  endif()
  find_program(KLOSS_APT_GET apt-get)
  if(NOT KLOSS_APT_GET)
    message(FATAL_ERROR
      "Kokkos was not found. Install it with Kokkos Kernels, for example by\n"
      "  spack install kokkos-kernels +blas ^kokkos +openmp +pic && spack load kokkos-kernels\n"
      "or set Kokkos_ROOT and KokkosKernels_ROOT to their prefixes.")
  endif()
  message(STATUS "Downloading Kokkos and Kokkos Kernels (the trilinos source package, 166 MB)")
  execute_process(COMMAND bash "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/fetch_debian_kokkos.sh" "${directory}"
                  COMMAND_ERROR_IS_FATAL ANY)
endfunction()

# Sets KLOSS_KOKKOS_PREFIX to a prefix that holds both libraries.
function(kloss_build_kokkos)
  set(kokkos "${KLOSS_KOKKOS_SOURCE_DIR}")
  set(kernels "${KLOSS_KOKKOS_KERNELS_SOURCE_DIR}")
  if((kokkos AND NOT kernels) OR (kernels AND NOT kokkos))
    message(FATAL_ERROR "Set both KLOSS_KOKKOS_SOURCE_DIR and KLOSS_KOKKOS_KERNELS_SOURCE_DIR, or neither.")
  endif()
  find_package(BLAS QUIET)
  if(NOT BLAS_FOUND)
    message(WARNING "No BLAS was found, so a linear source will be slow on the host. "
                    "On Debian or Ubuntu, install libopenblas-openmp-dev.")
  endif()
  string(MD5 key "${BLAS_FOUND} ${kokkos} ${kernels} ${KLOSS_KOKKOS_OPTIONS} ${BUILD_SHARED_LIBS} ${CMAKE_CXX_COMPILER} ${CMAKE_CXX_COMPILER_VERSION}")
  string(SUBSTRING "${key}" 0 12 key)
  set(prefix "${KLOSS_CACHE_DIR}/kokkos-${key}")
  file(LOCK "${KLOSS_CACHE_DIR}" DIRECTORY GUARD FUNCTION)
  if(NOT EXISTS "${prefix}/complete")
    if(NOT kokkos)
      kloss_download_kokkos("${KLOSS_CACHE_DIR}/source")
      set(kokkos "${KLOSS_CACHE_DIR}/source/kokkos")
      set(kernels "${KLOSS_CACHE_DIR}/source/kokkos-kernels")
    endif()
    kloss_build_dependency(Kokkos "${kokkos}" "${prefix}" -DCMAKE_CXX_STANDARD=17
                           -DKokkos_ENABLE_OPENMP=ON)
    kloss_build_dependency(KokkosKernels "${kernels}" "${prefix}" -DKokkosKernels_ENABLE_TPL_BLAS=${BLAS_FOUND}
                           -DKokkosKernels_ADD_DEFAULT_ETI=OFF -DKokkosKernels_ENABLE_TPL_CUSPARSE=OFF
                           -DKokkosKernels_ENABLE_TPL_CUSOLVER=OFF
                           "-DF77_BLAS_MANGLE=(name,NAME) name ## _") # or it asks a Fortran compiler
    # These files record the prefix, but an install of kloss carries them elsewhere.
    file(GLOB configs "${prefix}/lib/cmake/*/*.cmake")
    foreach(config IN LISTS configs)
      file(READ "${config}" text)
      string(REPLACE "${prefix}" "\${CMAKE_CURRENT_LIST_DIR}/../../.." text "${text}")
      file(WRITE "${config}" "${text}")
    endforeach()
    file(TOUCH "${prefix}/complete")
  endif()
  set(KLOSS_KOKKOS_PREFIX "${prefix}" PARENT_SCOPE)
endfunction()

if(NOT TARGET Kokkos::kokkos AND NOT KLOSS_KOKKOS_SOURCE_DIR AND NOT KLOSS_KOKKOS_KERNELS_SOURCE_DIR)
  # Debian's libtrilinos-kokkos-dev is found too, but defines no Kokkos:: targets.
  find_package(Kokkos CONFIG QUIET)
endif()
if(NOT "CUDA" IN_LIST Kokkos_DEVICES AND NOT KLOSS_KOKKOS_OPTIONS MATCHES "Kokkos_ENABLE_CUDA")
  kloss_expect_no_gpu()
endif()
if(NOT TARGET Kokkos::kokkos)
  kloss_build_kokkos()
  set(Kokkos_DIR "${KLOSS_KOKKOS_PREFIX}/lib/cmake/Kokkos")
  set(KokkosKernels_DIR "${KLOSS_KOKKOS_PREFIX}/lib/cmake/KokkosKernels")
  find_package(Kokkos CONFIG REQUIRED)
endif()
message(STATUS "Kokkos ${Kokkos_VERSION} with ${Kokkos_DEVICES}")

set(KLOSS_HAS_CUDA OFF)
if("CUDA" IN_LIST Kokkos_DEVICES)
  set(KLOSS_HAS_CUDA ON)
  if(Kokkos_VERSION VERSION_LESS 4.7)
    message(FATAL_ERROR "With CUDA, kloss needs Kokkos 4.7 or later, and found ${Kokkos_VERSION}. "
                        "Set Kokkos_ROOT to a later one.")
  endif()
  if(Kokkos_COMPILE_LANGUAGE STREQUAL "CUDA")
    message(FATAL_ERROR "This Kokkos was built with Kokkos_ENABLE_COMPILE_AS_CMAKE_LANGUAGE=ON, which kloss does not "
                        "support. Use one that was built without it; in Spack, that is kokkos ~cmake_lang +wrapper.")
  endif()
  find_package(CUDAToolkit 12 REQUIRED)
  set(KLOSS_CUDA_VERSION ${CUDAToolkit_VERSION})
  get_property(kloss_kokkos_launcher GLOBAL PROPERTY RULE_LAUNCH_COMPILE)
  if(kloss_kokkos_launcher AND CMAKE_CXX_COMPILER_LAUNCHER)
    message(STATUS "kloss is built without ${CMAKE_CXX_COMPILER_LAUNCHER}, behind which Kokkos would not find the compiler")
    set(CMAKE_CXX_COMPILER_LAUNCHER "")
  endif()
endif()

if(NOT TARGET Kokkos::kokkoskernels)
  find_package(KokkosKernels CONFIG QUIET)
endif()
set(KLOSS_KOKKOS_KERNELS "")
if(TARGET Kokkos::kokkoskernels)
  set(KLOSS_KOKKOS_KERNELS Kokkos::kokkoskernels)
elseif(KLOSS_HAS_CUDA)
  message(STATUS "No Kokkos Kernels: a Linear on the host will need the BLAS of PyTorch, or one that the program links")
else()
  message(FATAL_ERROR "Kokkos was found in ${Kokkos_DIR}, but no Kokkos Kernels, which a build without CUDA needs. "
                      "Build it against that Kokkos and set KokkosKernels_ROOT to its prefix.")
endif()
