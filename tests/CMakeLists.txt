if(MOEQ_GOOGLETEST)
    add_subdirectory(${MOEQ_GOOGLETEST} googletest EXCLUDE_FROM_ALL)
    foreach(target gtest gmock)
        target_compile_options(${target} PRIVATE -O0)
    endforeach()
else()
    find_package(GTest CONFIG REQUIRED)
endif()
include(GoogleTest)

add_library(moeq_test_settings INTERFACE)
target_include_directories(moeq_test_settings INTERFACE . ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(moeq_test_settings INTERFACE GTest::gmock GTest::gtest_main)
set(test_optimization -O1)
if(MOEQ_SANITIZE)
    # With sanitizers, -O1 takes longer to compile than it saves.
    set(test_optimization -Og)
endif()
target_compile_options(moeq_test_settings INTERFACE ${test_optimization})
target_compile_definitions(moeq_test_settings INTERFACE $<$<BOOL:${CMAKE_CROSSCOMPILING}>:MOEQ_CROSS_BUILT>)

# What runs on every device.
add_library(moeq_shared_suites OBJECT cpp/expert_map_test.cpp cpp/hard_inputs_test.cpp cpp/helpers.cpp
                                      cpp/router_test.cpp)
target_link_libraries(moeq_shared_suites PUBLIC moeq_test_settings)

# What runs on every CPU path, and on Metal.
add_library(moeq_product_suites OBJECT cpp/experts_test.cpp cpp/linear_test.cpp)
target_link_libraries(moeq_product_suites PUBLIC moeq_test_settings)

# What runs on every CPU path.
add_library(moeq_path_suites OBJECT cpp/attention_test.cpp cpp/delta_net_test.cpp cpp/export_test.cpp
                                    cpp/formats_test.cpp cpp/paths.cpp cpp/properties_test.cpp
                                    cpp/widened_test.cpp)
target_link_libraries(moeq_path_suites PUBLIC moeq_test_settings)

add_executable(moeq_tests
    cpp/allocations.cpp
    cpp/context_test.cpp
    cpp/crowding_test.cpp
    cpp/errors_test.cpp
    cpp/load_test.cpp
    cpp/machines_test.cpp
    cpp/partitions_test.cpp
    cpp/plan_test.cpp
    cpp/schedule_test.cpp
    cpp/stream_test.cpp
    cpp/submit_test.cpp
    cpp/system_test.cpp
)
target_link_libraries(moeq_tests PRIVATE moeq_shared_suites moeq_product_suites moeq_path_suites moeq_internal)
target_compile_definitions(moeq_tests PRIVATE MOEQ_NUMA=$<BOOL:${MOEQ_NUMA}>)
# The list of paths depends on the machine that runs the tests.
gtest_discover_tests(moeq_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES DISCOVERY_TIMEOUT 60)

if(MOEQ_EMULATE_X86 AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
    add_subdirectory(x86)
endif()

add_subdirectory(fuzz)

if(MOEQ_TEST_RACES)
    add_subdirectory(races)
endif()

if(MOEQ_CUDA OR MOEQ_EMULATE_CUDA)
    add_subdirectory(cuda)
endif()

if(MOEQ_METAL OR MOEQ_EMULATE_METAL)
    add_subdirectory(metal)
endif()

if(MOEQ_TEST_PLUGIN)
    add_subdirectory(ggml)
endif()

add_executable(c_api_test c/c_api_test.c)
target_link_libraries(c_api_test PRIVATE moeq)
add_test(NAME c_api COMMAND c_api_test)

# So that it is compiled with warnings and linted.
add_library(example_objects OBJECT ../examples/run_layer.cpp)
target_link_libraries(example_objects PRIVATE moeq)
