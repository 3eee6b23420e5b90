# Chooses the GPUs that kloss's kernels are compiled for, whichever one Kokkos was built for. Sets
# KLOSS_ARCHITECTURES, such as 80;90, and KLOSS_GENCODES, which is empty if Kokkos's flag must stay.

set(KLOSS_CUDA_ARCHITECTURES "" CACHE STRING
    "The GPUs to compile for, such as 80;90, or all. By default those of this machine, or else Kokkos's")
set(kloss_all_architectures 80 89 90 100 120)

# Sets `result` to the virtual architecture of the code for `architecture`. The sources differ only at 80
# and 90, so later GPUs share one compilation to PTX, which is most of the time.
function(kloss_virtual_architecture result architecture)
  foreach(shared 80 90)
    if(architecture GREATER_EQUAL shared)
      set(virtual ${shared})
    endif()
  endforeach()
  if(architecture LESS 80)
    set(virtual ${architecture})
  endif()
  set(${result} ${virtual} PARENT_SCOPE)
endfunction()

# `oldest` is Kokkos's architecture, `known` are nvcc's, and `present` are this machine's.
function(kloss_choose_architectures oldest known present)
  string(REGEX REPLACE "[ ,]+" ";" wanted "${KLOSS_CUDA_ARCHITECTURES}")
  if(wanted STREQUAL "all")
    set(wanted ${kloss_all_architectures})
  endif()
  foreach(each IN LISTS wanted)
    if(NOT each IN_LIST known)
      list(JOIN known " " known)
      message(FATAL_ERROR "KLOSS_CUDA_ARCHITECTURES has ${each}, and this nvcc compiles only for ${known}.")
    elseif(each LESS oldest)
      message(FATAL_ERROR "KLOSS_CUDA_ARCHITECTURES has ${each}, but this Kokkos was built for ${oldest} and "
                          "starts on no older GPU. Use a Kokkos for ${each}, which serves all later GPUs too.")
    endif()
  endforeach()
  if(NOT wanted)
    foreach(gpu IN LISTS present)
      # A GPU that is newer than nvcc gets the newest PTX.
      set(best "")
      foreach(each IN LISTS known)
        if(each GREATER_EQUAL oldest AND each LESS_EQUAL gpu AND (NOT best OR each GREATER best))
          set(best ${each})
        endif()
      endforeach()
      list(APPEND wanted ${best})
      if(NOT best)
        kloss_report_unused_gpu("its Kokkos was built for ${oldest}, and starts on no GPU of ${gpu}"
          "To build for other machines, set KLOSS_CUDA_ARCHITECTURES")
      endif()
    endforeach()
  endif()
  if(NOT wanted)
    set(wanted ${oldest})
  endif()
  list(REMOVE_DUPLICATES wanted)
  list(SORT wanted COMPARE NATURAL)
  set(gencodes "")
  foreach(each IN LISTS wanted)
    kloss_virtual_architecture(virtual ${each})
    list(APPEND gencodes -gencode=arch=compute_${virtual},code=sm_${each})
  endforeach()
  set(KLOSS_ARCHITECTURES ${wanted} PARENT_SCOPE)
  set(KLOSS_GENCODES ${gencodes} -gencode=arch=compute_${virtual},code=compute_${virtual} PARENT_SCOPE)
endfunction()

# Links `target` to Kokkos, and compiles its kernels for KLOSS_ARCHITECTURES.
function(kloss_use_kokkos target)
  target_link_libraries(${target} PRIVATE Kokkos::kokkos)
  if(KLOSS_GENCODES)
    get_property(kokkos_launcher GLOBAL PROPERTY RULE_LAUNCH_COMPILE)
    list(JOIN KLOSS_GENCODES " " gencodes)
    set_property(TARGET ${target} PROPERTY RULE_LAUNCH_COMPILE
      "bash \"${CMAKE_CURRENT_FUNCTION_LIST_DIR}/with_gencodes.sh\" ${gencodes} -- ${kokkos_launcher}")
  endif()
endfunction()

if(KLOSS_HAS_CUDA)
  set(KLOSS_ARCHITECTURES ${Kokkos_CUDA_ARCHITECTURES})
  # Another compiler takes other flags, and relocatable code is linked for Kokkos's architecture alone.
  if(Kokkos_CXX_COMPILER_ID STREQUAL "NVIDIA" AND NOT Kokkos_ENABLE_CUDA_RELOCATABLE_DEVICE_CODE)
    execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE kloss_known
                    COMMAND_ERROR_IS_FATAL ANY)
    string(REGEX MATCHALL "[0-9]+" kloss_known "${kloss_known}")
    kloss_choose_architectures(${Kokkos_CUDA_ARCHITECTURES} "${kloss_known}" "${KLOSS_PRESENT_GPUS}")
  elseif(KLOSS_CUDA_ARCHITECTURES AND NOT KLOSS_CUDA_ARCHITECTURES STREQUAL KLOSS_ARCHITECTURES)
    message(FATAL_ERROR "KLOSS_CUDA_ARCHITECTURES needs a Kokkos that nvcc built, without relocatable device code. "
                        "With this one, kloss can be compiled only for ${KLOSS_ARCHITECTURES}.")
  endif()
  message(STATUS "kloss CUDA architectures: ${KLOSS_ARCHITECTURES}")
endif()
