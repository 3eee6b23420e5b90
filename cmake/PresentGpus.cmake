# Sets KLOSS_PRESENT_GPUS to the architectures of this machine's GPUs, such as 80;90.

option(KLOSS_ALLOW_CPU_ONLY "Build for the CPU if no Kokkos has CUDA, even on a machine with a GPU" OFF)

execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                OUTPUT_VARIABLE KLOSS_PRESENT_GPUS ERROR_QUIET RESULT_VARIABLE kloss_has_no_gpu)
string(REGEX MATCHALL "[0-9]+\\.[0-9]" KLOSS_PRESENT_GPUS "${KLOSS_PRESENT_GPUS}")
string(REPLACE "." "" KLOSS_PRESENT_GPUS "${KLOSS_PRESENT_GPUS}")
if(kloss_has_no_gpu)
  set(KLOSS_PRESENT_GPUS "")
endif()

# pip shows nothing of a build that succeeds, so there this is an error.
function(kloss_report_unused_gpu cause otherwise)
  set(level WARNING)
  if(SKBUILD)
    set(level FATAL_ERROR)
    string(APPEND otherwise ", as by pip's -C cmake.define.NAME=VALUE")
  endif()
  message(${level} "kloss would not use this machine's GPU, since ${cause}. Set CMAKE_PREFIX_PATH to the prefix of "
    "a Kokkos with CUDA for that GPU or an older one, or run `spack install kloss+cuda+python`: see "
    "docs/installation.md. ${otherwise}.")
endfunction()

function(kloss_expect_no_gpu)
  if(KLOSS_PRESENT_GPUS AND NOT KLOSS_ALLOW_CPU_ONLY)
    kloss_report_unused_gpu("it found no Kokkos with CUDA" "To build for the CPU alone, set KLOSS_ALLOW_CPU_ONLY=ON")
  endif()
endfunction()
