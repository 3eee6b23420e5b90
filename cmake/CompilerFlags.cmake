# Warnings for everything in this project, and the flags of the files that hold kernels.

# A switch that misses an enumerator is an error, so that a new one cannot run as another.
set(KLOSS_WARNINGS -Wall -Wextra -Wno-missing-field-initializers -Werror=switch)
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${KLOSS_WARNINGS}>")
if(KLOSS_WARNINGS_AS_ERRORS)
  add_compile_options($<$<COMPILE_LANGUAGE:C,CXX>:-Werror>)
endif()

# Kernels inline thousands of references, and UBSan's checks of each would triple the time to compile
# them. AddressSanitizer finds a bad address too.
set(KLOSS_KERNEL_FLAGS "")
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=[a-z,]*undefined")
  set(KLOSS_KERNEL_FLAGS -fno-sanitize=null,alignment,object-size,vptr,pointer-overflow)
endif()
