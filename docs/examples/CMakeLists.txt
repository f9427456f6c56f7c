# cmake -S docs/examples -B build-example -DCMAKE_PREFIX_PATH=<where tokenmill is installed>
cmake_minimum_required(VERSION 3.22)
project(tokenmill_example LANGUAGES CXX)

find_package(tokenmill 0.1 REQUIRED)
add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE tokenmill::tokenmill)
