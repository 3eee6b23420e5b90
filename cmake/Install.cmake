# The relocatable package. A Kokkos that this build supplied goes along, in a folder of its own.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/kloss)
set(includes INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS kloss EXPORT kloss_cxx ${includes})
install(TARGETS kloss_c EXPORT kloss_c ${includes})
install(TARGETS kloss_reference EXPORT kloss_reference ${includes})
foreach(part cxx c reference)
  install(EXPORT kloss_${part} NAMESPACE kloss:: DESTINATION ${package_dir})
endforeach()
install(DIRECTORY include/ reference/include/ TYPE INCLUDE)

if(KLOSS_KOKKOS_PREFIX)
  set(carried ${CMAKE_INSTALL_LIBDIR}/kloss)
  set(kokkos_hint "\${CMAKE_CURRENT_LIST_DIR}/../../kloss")
  set(kernels_hint "${kokkos_hint}")
  install(DIRECTORY ${KLOSS_KOKKOS_PREFIX}/bin ${KLOSS_KOKKOS_PREFIX}/include ${KLOSS_KOKKOS_PREFIX}/lib
          DESTINATION ${carried} USE_SOURCE_PERMISSIONS PATTERN pkgconfig EXCLUDE)
else()
  set(kokkos_hint "${Kokkos_DIR}")
  set(kernels_hint "${KokkosKernels_DIR}")
endif()

get_target_property(library_type kloss TYPE)
configure_file(cmake/klossConfig.cmake.in klossConfig.cmake @ONLY)
# Any later version with the same major number builds the same sources, and has the same C ABI.
write_basic_package_version_file(klossConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/klossConfig.cmake ${PROJECT_BINARY_DIR}/klossConfigVersion.cmake
              cmake/modules/FindNCCL.cmake
        DESTINATION ${package_dir})
