add_executable(moeq_cli
    bench.cpp
    ceilings.cpp
    info.cpp
    inspect.cpp
    main.cpp
    npy.cpp
    run.cpp
    terminal.cpp
    verify.cpp
    workloads.cpp
)
set_target_properties(moeq_cli PROPERTIES OUTPUT_NAME moeq RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(moeq_cli PRIVATE moeq_internal CLI11::CLI11 fmt::fmt-header-only nlohmann_json::nlohmann_json)
# None of this is hot, and its libraries are slow to optimize.
target_compile_options(moeq_cli PRIVATE -O1)

if(SKBUILD)
    install(TARGETS moeq_cli DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
    install(TARGETS moeq_cli)
endif()
