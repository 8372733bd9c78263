add_executable(moeq_write_decoders writer/main.cpp)
target_include_directories(moeq_write_decoders PRIVATE ${PROJECT_SOURCE_DIR}/include ..)
target_compile_options(moeq_write_decoders PRIVATE -O0)
set(decoders ${CMAKE_CURRENT_BINARY_DIR}/decoders.metal)
add_custom_command(OUTPUT ${decoders} COMMAND moeq_write_decoders ${decoders} DEPENDS moeq_write_decoders VERBATIM)

set(parts common lane weights plan gather outputs products combine)
list(TRANSFORM parts REPLACE ".+" "${CMAKE_CURRENT_SOURCE_DIR}/kernels/\\0.metal")
list(INSERT parts 2 ${decoders})
list(PREPEND parts ${CMAKE_CURRENT_SOURCE_DIR}/jobs.hpp)
list(JOIN parts | joined)
set(stem ${CMAKE_CURRENT_BINARY_DIR}/kernels)
add_custom_command(OUTPUT ${stem}.metal ${stem}.cpp DEPENDS ${parts} join.cmake VERBATIM
                   COMMAND ${CMAKE_COMMAND} -DPARTS=${joined} -DOUTPUT=${stem} -P ${CMAKE_CURRENT_SOURCE_DIR}/join.cmake)
add_custom_target(moeq_metal_source DEPENDS ${stem}.metal)

# The code that dispatches kernels knows nothing of Apple's headers.
add_library(moeq_metal_host OBJECT gpu.cpp operators.cpp projection.cpp stages.cpp ${stem}.cpp)
target_include_directories(moeq_metal_host PRIVATE ${PROJECT_SOURCE_DIR}/include ..)
add_dependencies(moeq_metal_host moeq_metal_source)

if(MOEQ_METAL)
    add_library(moeq_metal_runtime OBJECT apple/runtime.mm)
    target_include_directories(moeq_metal_runtime PRIVATE ${PROJECT_SOURCE_DIR}/include ..)
    target_compile_options(moeq_metal_runtime PRIVATE -fobjc-arc -Wall -Wextra)
endif()
