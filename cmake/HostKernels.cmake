# The host's vector kernels. On x86-64 Linux there are three copies, of which the library chooses one
# as it runs. Elsewhere, or with KLOSS_HOST_FLAGS, there is one.

set(KLOSS_HOST_FLAGS "" CACHE STRING "Flags for a single copy of the host's kernels, such as -march=native")

set(copies only)
separate_arguments(only_flags NATIVE_COMMAND "${KLOSS_HOST_FLAGS}")
set(plain_flags "")
set(avx2_flags -mavx2 -mfma -mf16c)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
if(NOT only_flags AND CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set(copies plain avx2 avx512)
  set_property(SOURCE sweep/host/dispatch.cpp PROPERTY COMPILE_DEFINITIONS KLOSS_HOST_COPIES)
endif()

# objcopy can make neither a "unique" symbol local, nor one that is left for link-time optimisation.
set(flags -ffp-contract=fast -Wno-psabi -fno-lto $<$<CXX_COMPILER_ID:GNU>:-fno-gnu-unique>)
# With its usual limit g++ loses track of a variant's constants, and tests every option in the loops.
list(APPEND flags $<$<CXX_COMPILER_ID:GNU>:--param=sccvn-max-alias-queries-per-access=20000>)
if(CMAKE_CXX_COMPILER MATCHES "nvcc_wrapper")
  list(APPEND flags --host-only)
endif()

set(sealed_objects "")
foreach(copy ${copies})
  foreach(student float bfloat16 float16)
    set(name kloss_host_${copy}_${student})
    add_library(${name} OBJECT sweep/host/rows.cpp)
    target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
    target_compile_definitions(${name} PRIVATE KLOSS_STUDENT=${student} KLOSS_HOST_COPY=${copy} KLOSS_HOST_VECTORS)
    target_compile_options(${name} PRIVATE ${${copy}_flags} ${flags} ${KLOSS_KERNEL_FLAGS})
    set(object $<TARGET_OBJECTS:${name}>)
    if(NOT copy STREQUAL "only")
      # The linker keeps one body of each inline function, which might be that with AVX-512. So all
      # of a copy's symbols but its entry become local.
      set(sealed ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
      add_custom_command(OUTPUT ${sealed} DEPENDS ${name} ${object} VERBATIM
                         COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=*built_host_rows*
                                 --remove-section=.group --remove-section=.llvm_addrsig ${object} ${sealed})
      list(APPEND sealed_objects ${sealed})
      set(object ${sealed})
    endif()
    set_property(GLOBAL APPEND PROPERTY KLOSS_OBJECTS ${object})
  endforeach()
endforeach()
add_custom_target(kloss_host_kernels DEPENDS ${sealed_objects})
