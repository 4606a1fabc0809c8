# For find_package(farput). Each target has all the headers.
#
#   farput::farput   the shared library
#   farput::static   the static library
#   farput::device   no library, and C++17, for kernels that include farput/device.hpp
#   farput::nvshmem  what an NVSHMEM program needs, if farput has the feature nvshmem-compat

get_filename_component(_farput_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_farput_prefix "${_farput_prefix}/../../.." ABSOLUTE)

# An MPI library's folder may hold another shmem.h, and a target's own folders come before those of
# its libraries. So each target that links farput searches first a folder that leads to farput's.
include_directories(BEFORE
  "$<$<BOOL:$<TARGET_PROPERTY:FARPUT_LINKED>>:${_farput_prefix}/include/farput/first>")

if(TARGET farput::farput)
  unset(_farput_prefix)
  return()
endif()

add_library(farput::farput SHARED IMPORTED)
set_target_properties(farput::farput PROPERTIES
  IMPORTED_LOCATION "${_farput_prefix}/lib/libfarput.so.@VERSION@"
  IMPORTED_SONAME "@SONAME@")

add_library(farput::static STATIC IMPORTED)
set_target_properties(farput::static PROPERTIES
  IMPORTED_LOCATION "${_farput_prefix}/lib/libfarput.a"
  INTERFACE_LINK_LIBRARIES "@NEEDS@")

add_library(farput::device INTERFACE IMPORTED)
foreach(_farput_language CXX CUDA HIP)
  if(CMAKE_${_farput_language}_COMPILER_LOADED)
    string(TOLOWER "${_farput_language}_std_17" _farput_feature)
    set_property(TARGET farput::device APPEND PROPERTY INTERFACE_COMPILE_FEATURES ${_farput_feature})
  endif()
endforeach()

set_target_properties(farput::farput farput::static farput::device PROPERTIES
  INTERFACE_INCLUDE_DIRECTORIES "${_farput_prefix}/include")
set_target_properties(farput::farput farput::static PROPERTIES
  INTERFACE_FARPUT_LINKED TRUE
  COMPATIBLE_INTERFACE_BOOL FARPUT_LINKED)
include("${CMAKE_CURRENT_LIST_DIR}/farput-nvshmem.cmake" OPTIONAL)
unset(_farput_feature)
unset(_farput_prefix)
