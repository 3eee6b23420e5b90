# Programs written against release 0.1.0. They are frozen: a change that needs one of them edited
# breaks users' programs too. program.py is run by tests/python/test_released.py.
enable_language(C)

add_executable(kloss_released_cxx program.cpp)
target_link_libraries(kloss_released_cxx PRIVATE kloss::kloss kloss::reference)
add_test(NAME Released.CxxProgram COMMAND kloss_released_cxx)

# As a binary built then: that release's header, and today's library.
add_executable(kloss_released_c program.c)
target_include_directories(kloss_released_c BEFORE PRIVATE include)
target_link_libraries(kloss_released_c PRIVATE kloss::c m)
add_test(NAME Released.CProgram COMMAND kloss_released_c)

# The same source with today's header, which must have the same layout and numbers.
add_executable(kloss_released_c_rebuilt program.c layout.c)
target_link_libraries(kloss_released_c_rebuilt PRIVATE kloss::c m)
add_test(NAME Released.CProgramRebuilt COMMAND kloss_released_c_rebuilt)

if(KLOSS_BUILD_PERF)
  add_test(NAME Released.PerfFlags
           COMMAND kloss_perf --host --samples=1 --loss=ce,soft_ce --rows=8 --vocab=40 --type=f16
                   --verb=fused_out --hidden=8 --logits=rounded --budget=1 --dropped=10
                   --transport=self --schedule=portable --launch=calls)
endif()
