# The test oracle. It links neither Kokkos nor kloss, and shares no code with them.
add_library(kloss_reference loss.cpp rounding.cpp)
add_library(kloss::reference ALIAS kloss_reference)
set_target_properties(kloss_reference PROPERTIES EXPORT_NAME reference SOVERSION ${PROJECT_VERSION})
target_compile_features(kloss_reference PUBLIC cxx_std_20)
target_include_directories(kloss_reference PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
