# cmake -S examples/cuda -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.18)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80 90)
endif()
project(farput_cuda_example LANGUAGES CXX CUDA)

find_package(farput 0.1 REQUIRED)
find_package(Threads REQUIRED)

add_executable(allreduce allreduce.cu)
target_link_libraries(allreduce PRIVATE farput::farput farput::device Threads::Threads)
