# The target farput::nvshmem, which takes the place of nvshmem::nvshmem_host and nvshmem_device.
#
# It adds NVSHMEM's headers and device library if it finds them: under NVSHMEM_HOME or NVSHMEM_PREFIX,
# or on CMake's search paths. Otherwise the project's own settings must lead to them.

set(_farput_hints ${NVSHMEM_HOME} ${NVSHMEM_PREFIX} $ENV{NVSHMEM_HOME} $ENV{NVSHMEM_PREFIX})
find_path(FARPUT_NVSHMEM_INCLUDE_DIR nvshmem.h HINTS ${_farput_hints} PATH_SUFFIXES include)
find_library(FARPUT_NVSHMEM_DEVICE_LIBRARY nvshmem_device HINTS ${_farput_hints} PATH_SUFFIXES lib lib64)
unset(_farput_hints)

add_library(farput::nvshmem INTERFACE IMPORTED)
set_target_properties(farput::nvshmem PROPERTIES
  INTERFACE_COMPILE_OPTIONS "$<$<COMPILE_LANGUAGE:CXX,CUDA>:SHELL:-include farput/nvshmem.cuh>")
if(FARPUT_NVSHMEM_INCLUDE_DIR)
  target_include_directories(farput::nvshmem INTERFACE "${FARPUT_NVSHMEM_INCLUDE_DIR}")
endif()
if(FARPUT_NVSHMEM_DEVICE_LIBRARY)
  target_link_libraries(farput::nvshmem INTERFACE "${FARPUT_NVSHMEM_DEVICE_LIBRARY}")
else()
  target_link_libraries(farput::nvshmem INTERFACE nvshmem_device)
endif()
target_link_libraries(farput::nvshmem INTERFACE farput::farput farput::device)
# NVSHMEM's headers include CUDA's, which a C++ compiler does not find by itself.
target_include_directories(farput::nvshmem INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
