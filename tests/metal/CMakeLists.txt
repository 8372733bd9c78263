# The same tests, and those that every CPU path has, run on a Mac and in the emulation.
add_library(moeq_metal_suites OBJECT layers_test.cpp paths.cpp stages_test.cpp)
target_link_libraries(moeq_metal_suites PUBLIC moeq_test_settings)
set(suites moeq_metal_suites moeq_shared_suites moeq_product_suites)

if(MOEQ_METAL)
    add_executable(moeq_metal_tests)
    target_link_libraries(moeq_metal_tests PRIVATE ${suites} moeq_internal)
endif()

if(MOEQ_EMULATE_METAL)
    find_package(Boost REQUIRED COMPONENTS context)
    set(sanitize -fsanitize=address,alignment -fno-sanitize-recover=all -g1)
    add_library(moeq_emulated_metal OBJECT emulation/kernels.cpp emulation/matrices.cpp emulation/runtime.cpp
                                           ../emulation/threads.cpp)
    add_dependencies(moeq_emulated_metal moeq_metal_source)
    target_include_directories(moeq_emulated_metal PRIVATE emulation)
    target_include_directories(moeq_emulated_metal SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/src/metal)
    target_link_libraries(moeq_emulated_metal PUBLIC moeq_test_settings Boost::context)
    set_source_files_properties(emulation/kernels.cpp PROPERTIES COMPILE_OPTIONS
                                "${sanitize};-O2;-ffp-contract=off;-fno-strict-aliasing;-Wno-attributes")
    set_source_files_properties(emulation/matrices.cpp ../emulation/threads.cpp PROPERTIES COMPILE_OPTIONS -O3)
    target_link_options(moeq_emulated_metal INTERFACE ${sanitize})
    set(emulated moeq_emulated_metal moeq_metal_host moeq_no_cuda moeq_core)

    add_executable(moeq_metal_emulated_tests)
    target_link_libraries(moeq_metal_emulated_tests PRIVATE ${suites} ${emulated})
    gtest_discover_tests(moeq_metal_emulated_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
                         PROPERTIES LABELS metal-emulated)

    if(MOEQ_BUILD_CLI)
        add_executable(moeq_on_emulated_metal)
        target_link_libraries(moeq_on_emulated_metal PRIVATE moeq_commands ${emulated})
    endif()
endif()
