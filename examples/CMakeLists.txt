add_executable(next_word next_word/main.cpp next_word/text.cpp)
target_link_libraries(next_word PRIVATE kloss::kloss kloss::reference Kokkos::kokkoskernels)
# Every Debian system has the licences; any other has this project's manual.
set(default_text /usr/share/common-licenses)
if(NOT EXISTS ${default_text})
  get_filename_component(default_text ../docs ABSOLUTE)
endif()
target_compile_definitions(next_word PRIVATE DEFAULT_TEXT="${default_text}")

add_executable(policy_gradient policy_gradient.cpp)
target_link_libraries(policy_gradient PRIVATE kloss::kloss kloss::reference)
