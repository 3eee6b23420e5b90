# Also a project of its own: cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=<kloss's prefix>
cmake_minimum_required(VERSION 3.22)
project(kloss_examples LANGUAGES CXX)

if(NOT TARGET kloss::kloss)
  set(CMAKE_CXX_EXTENSIONS OFF)
  find_package(kloss 0.1 REQUIRED)
  enable_testing()
endif()

foreach(example cross_entropy fused_distillation policy_gradient)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE kloss::kloss kloss::reference)
  add_test(NAME Example.${example} COMMAND ${example})
endforeach()

if(KLOSS_HAS_MPI)
  add_executable(sharded_head sharded_head.cpp)
  target_link_libraries(sharded_head PRIVATE kloss::kloss)
endif()

add_executable(next_word next_word/main.cpp next_word/text.cpp)
target_link_libraries(next_word PRIVATE kloss::kloss kloss::reference)
# Every Debian system has the licences; any other has this project's manual.
set(default_text /usr/share/common-licenses)
if(NOT EXISTS ${default_text})
  get_filename_component(default_text ../docs ABSOLUTE)
endif()
target_compile_definitions(next_word PRIVATE DEFAULT_TEXT="${default_text}")

add_subdirectory(c)
