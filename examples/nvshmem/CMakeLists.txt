# cmake -S examples/nvshmem -B build -DCMAKE_PREFIX_PATH=PREFIX -DNVSHMEM_HOME=FOLDER && cmake --build build
cmake_minimum_required(VERSION 3.18)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80 90)
endif()
project(farput_nvshmem_example LANGUAGES CUDA)

find_package(farput 0.1 REQUIRED)

add_executable(shift shift.cu)
set_target_properties(shift PROPERTIES CUDA_SEPARABLE_COMPILATION ON)
target_link_libraries(shift PRIVATE farput::nvshmem)
