# cmake -S examples/c -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.18)
project(farput_c_examples LANGUAGES C)

find_package(farput 0.1 REQUIRED)

add_executable(pipeline pipeline.c)
target_link_libraries(pipeline PRIVATE farput::farput)

# The same with the static library.
add_executable(pipeline-static pipeline.c)
target_link_libraries(pipeline-static PRIVATE farput::static)
