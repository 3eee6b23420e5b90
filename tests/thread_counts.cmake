# Fails unless PROGRAM prints the same digests for each number of threads.
foreach(threads 1 2 3 7)
  set(ENV{OMP_NUM_THREADS} ${threads})
  execute_process(COMMAND ${PROGRAM} --gtest_filter=*PrintsDigests* OUTPUT_VARIABLE output
                  COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "digest [0-9]+" digests "${output}")
  if(threads EQUAL 1)
    set(expected "${digests}")
  endif()
  if(NOT digests OR NOT digests STREQUAL expected)
    message(FATAL_ERROR "With ${threads} threads: ${digests}\nWith one: ${expected}")
  endif()
endforeach()
