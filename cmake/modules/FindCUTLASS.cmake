# Sets CUTLASS_INCLUDE_DIR. The second suffix is that of PyPI's nvidia-cutlass, under site-packages.
find_path(CUTLASS_INCLUDE_DIR cutlass/version.h PATH_SUFFIXES include cutlass_library/source/include)

if(CUTLASS_INCLUDE_DIR)
  file(STRINGS ${CUTLASS_INCLUDE_DIR}/cutlass/version.h CUTLASS_VERSION REGEX "#define CUTLASS_(MAJOR|MINOR|PATCH) ")
  string(REGEX MATCHALL "[0-9]+" CUTLASS_VERSION "${CUTLASS_VERSION}")
  list(JOIN CUTLASS_VERSION . CUTLASS_VERSION)
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(CUTLASS REQUIRED_VARS CUTLASS_INCLUDE_DIR VERSION_VAR CUTLASS_VERSION)
