# Also a project of its own, which needs no C++ compiler.
cmake_minimum_required(VERSION 3.22)
project(kloss_c_example LANGUAGES C)

if(NOT TARGET kloss::c)
  find_package(kloss 0.1 REQUIRED)
  enable_testing()
endif()

add_executable(from_c from_c.c)
target_link_libraries(from_c PRIVATE kloss::c)
add_test(NAME Example.from_c COMMAND from_c)
