kloss_add_test_objects(kloss_plain_rank_tests c_api_test.cpp chosen_test.cpp exponentials_test.cpp linear_test.cpp mistakes_test.cpp
                       mpi_test.cpp split.cpp values_test.cpp world.cpp)
add_executable(kloss_rank_tests $<TARGET_OBJECTS:kloss_plain_rank_tests>)
target_link_libraries(kloss_rank_tests PRIVATE kloss_test_support kloss::c)
if(KLOSS_HAS_CUDA)
  target_sources(kloss_rank_tests PRIVATE cuda_aware_test.cpp)
endif()
if(KLOSS_HAS_NCCL)
  target_sources(kloss_rank_tests PRIVATE nccl_test.cpp)
endif()

foreach(ranks 1 2 3 4)
  kloss_add_mpi_test(Ranks.${ranks} ${ranks} kloss_rank_tests)
endforeach()
