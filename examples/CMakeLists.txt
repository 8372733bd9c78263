# A project of its own, which builds against an installed moeq.
cmake_minimum_required(VERSION 3.22)
project(moeq_examples CXX)

find_package(moeq 0.1 REQUIRED)
add_executable(run_layer run_layer.cpp)
target_link_libraries(run_layer PRIVATE moeq::moeq)
