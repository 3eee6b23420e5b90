find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
set(package ${KLOSS_INSTALL_PYTHONDIR}/kloss)

# Kokkos comes in through a library of its own, for linking only, or it would send these to nvcc.
add_library(kloss_embedded STATIC)
kloss_embed(kloss_embedded PRIVATE)

nanobind_add_module(_core NOMINSIZE STABLE_ABI module.cpp request.cpp tensor.cpp)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(_core PRIVATE kloss_embedded)
if(NOT APPLE)
  target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL LINKER:--as-needed)
endif()
install(TARGETS _core DESTINATION ${package})

if(KLOSS_HAS_CUDA)
  add_library(_no_driver MODULE no_driver.cpp)
  set_target_properties(_no_driver PROPERTIES PREFIX "")
  target_include_directories(_no_driver SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_link_options(_no_driver PRIVATE LINKER:-soname,libcuda.so.1)
  add_dependencies(_core _no_driver)
  install(TARGETS _no_driver DESTINATION ${package})
endif()

get_target_property(kokkos_type Kokkos::kokkoscore TYPE)
if(NOT SKBUILD)
  install(DIRECTORY kloss/ DESTINATION ${package} PATTERN __pycache__ EXCLUDE)
elseif(kokkos_type STREQUAL "SHARED_LIBRARY")
  # A wheel goes to machines that have no Kokkos.
  install(IMPORTED_RUNTIME_ARTIFACTS Kokkos::kokkoscore LIBRARY DESTINATION ${package})
  set_target_properties(_core PROPERTIES INSTALL_RPATH $ORIGIN)
endif()
