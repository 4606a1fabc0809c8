# Another shmem.h comes first among the folders of two targets. Only one of them links farput.
cmake_minimum_required(VERSION 3.16)
project(first C)
include_directories(other)
find_package(farput REQUIRED)

add_library(between INTERFACE)
target_link_libraries(between INTERFACE farput::farput)
add_executable(hello ../hello.c)
target_link_libraries(hello PRIVATE between)

add_library(unrelated OBJECT unrelated.c)
