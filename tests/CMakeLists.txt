find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

add_library(moeq_test_settings INTERFACE)
target_include_directories(moeq_test_settings INTERFACE . ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(moeq_test_settings INTERFACE GTest::gmock GTest::gtest_main)
target_compile_options(moeq_test_settings INTERFACE -O1)

# What runs on every device.
add_library(moeq_shared_suites OBJECT cpp/hard_inputs_test.cpp cpp/helpers.cpp cpp/router_test.cpp)
target_link_libraries(moeq_shared_suites PUBLIC moeq_test_settings)

add_executable(moeq_tests
    cpp/context_test.cpp
    cpp/errors_test.cpp
    cpp/experts_test.cpp
    cpp/formats_test.cpp
    cpp/linear_test.cpp
    cpp/paths.cpp
    cpp/plan_test.cpp
    cpp/system_test.cpp
)
target_link_libraries(moeq_tests PRIVATE moeq_shared_suites moeq_internal)
# The list of paths depends on the machine that runs the tests.
gtest_discover_tests(moeq_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)

if(MOEQ_CUDA OR MOEQ_EMULATE_CUDA)
    add_subdirectory(cuda)
endif()

if(MOEQ_GGML_PLUGIN)
    add_subdirectory(ggml)
endif()

add_executable(c_api_test c/c_api_test.c)
target_link_libraries(c_api_test PRIVATE moeq)
add_test(NAME c_api COMMAND c_api_test)

# So that it is compiled with warnings and linted.
add_library(example_objects OBJECT ../examples/run_layer.cpp)
target_link_libraries(example_objects PRIVATE moeq)
