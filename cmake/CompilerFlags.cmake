# Warnings for everything in this project.

# A switch that misses an enumerator is an error, so that a new one cannot run as another.
set(KLOSS_WARNINGS -Wall -Wextra -Wno-missing-field-initializers -Werror=switch)
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${KLOSS_WARNINGS}>")
if(KLOSS_WARNINGS_AS_ERRORS)
  add_compile_options($<$<COMPILE_LANGUAGE:C,CXX>:-Werror>)
endif()
