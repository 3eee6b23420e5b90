# For a build without CUDA: warns if this machine has a GPU.
execute_process(COMMAND nvidia-smi --list-gpus OUTPUT_VARIABLE kloss_gpus ERROR_QUIET)
if(kloss_gpus MATCHES "^GPU 0: ([^(\n]+) ")
  string(CONCAT kloss_notice
    "kloss is being built for the CPU only, since it found no Kokkos with CUDA. To use this machine's "
    "${CMAKE_MATCH_1}, build it again with CMAKE_PREFIX_PATH set to the prefix of one, or run "
    "`spack install kloss+cuda+python`: see docs/installation.md.")
  message(WARNING "${kloss_notice}")
  if(SKBUILD)
    # pip shows nothing of a build that succeeds.
    execute_process(COMMAND ${CMAKE_COMMAND} -E echo "\nWARNING: ${kloss_notice}" OUTPUT_FILE /dev/tty)
  endif()
endif()
