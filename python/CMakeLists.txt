find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# Kokkos comes in through a library of its own, for linking only, or it would send these to nvcc.
add_library(kloss_embedded STATIC)
kloss_embed(kloss_embedded PRIVATE)

nanobind_add_module(_core NOMINSIZE module.cpp request.cpp tensor.cpp)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(_core PRIVATE kloss_embedded)
if(NOT APPLE)
  target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
endif()
install(TARGETS _core DESTINATION kloss)
