# The same tests, and those that every CPU path has, run on a GPU and in the emulation.
add_library(moeq_cuda_suites OBJECT faults_test.cpp hybrid_test.cpp layers_test.cpp paths.cpp products_test.cpp stages_test.cpp)
target_link_libraries(moeq_cuda_suites PUBLIC moeq_test_settings)

if(MOEQ_CUDA)
    add_executable(moeq_gpu_tests hardware.cpp)
    target_link_libraries(moeq_gpu_tests PRIVATE moeq_cuda_suites moeq_shared_suites moeq_internal)
endif()

if(MOEQ_EMULATE_CUDA)
    find_package(Boost REQUIRED COMPONENTS context)
    set(sanitize -fsanitize=address,alignment -fno-sanitize-recover=all -g1)
    add_library(moeq_emulated_kernels OBJECT ${MOEQ_CUDA_KERNELS})
    set_source_files_properties(${MOEQ_CUDA_KERNELS} PROPERTIES LANGUAGE CXX)
    target_include_directories(moeq_emulated_kernels PRIVATE ../emulation)
    target_link_libraries(moeq_emulated_kernels PRIVATE moeq_test_settings)
    target_compile_options(moeq_emulated_kernels PRIVATE ${sanitize} -ffp-contract=off -fno-strict-aliasing
                                                         $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)

    # The host code is not instrumented, but its allocations and copies are checked like all others.
    add_library(moeq_emulation OBJECT ../emulation/copies.cpp ../emulation/runtime.cpp ../emulation/tensor_cores.cpp
                                      ../emulation/threads.cpp)
    set_source_files_properties(../emulation/tensor_cores.cpp ../emulation/threads.cpp PROPERTIES COMPILE_OPTIONS -O3)
    target_link_libraries(moeq_emulation PUBLIC Boost::context PRIVATE moeq_test_settings)
    set(emulated moeq_emulation moeq_emulated_kernels moeq_cuda_host moeq_no_metal)

    # Takes the place of the library, for the command and for Python.
    add_library(moeq_on_emulated_cuda SHARED ../emulation/for_python.cpp $<TARGET_OBJECTS:moeq_paths>
                                             $<TARGET_OBJECTS:moeq_objects>)
    set_target_properties(moeq_on_emulated_cuda PROPERTIES OUTPUT_NAME moeq SOVERSION ${PROJECT_VERSION_MAJOR})
    target_include_directories(moeq_on_emulated_cuda PRIVATE ..)
    target_link_libraries(moeq_on_emulated_cuda PRIVATE ${emulated} moeq_core)
    target_link_options(moeq_on_emulated_cuda PRIVATE ${sanitize})

    add_executable(moeq_emulated_tests)
    target_link_libraries(moeq_emulated_tests PRIVATE moeq_cuda_suites moeq_shared_suites ${emulated} moeq_core)
    target_link_options(moeq_emulated_tests PRIVATE ${sanitize})
    gtest_discover_tests(moeq_emulated_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES LABELS cuda-emulated)
endif()
