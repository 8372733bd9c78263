# libggml-moeq.so needs nothing of ggml's to build: host/ learns what it needs from the program that loads it.
add_library(ggml-moeq MODULE
    attention.cpp
    backend.cpp
    claims.cpp
    delta_net.cpp
    hadamard.cpp
    host/check.cpp
    host/cpu.cpp
    host/functions.cpp
    host/layout.cpp
    host/nodes.cpp
    host_flags.cpp
    latent_attention.cpp
    layer_pattern.cpp
    messages.cpp
    operators.cpp
    packed_buffer.cpp
    placement.cpp
    registry.cpp
    reservation.cpp
    settings.cpp
    source_pages.cpp
    streaming.cpp
    tensors.cpp
    threads.cpp
    trials.cpp
)
set_source_files_properties(hadamard.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
target_include_directories(ggml-moeq PRIVATE .)
target_link_libraries(ggml-moeq PRIVATE moeq fmt::fmt-header-only OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
target_link_options(ggml-moeq PRIVATE LINKER:--no-undefined)

# For a llama.cpp whose structs the plug-in does not know.
if(MOEQ_LLAMA_CPP)
    get_filename_component(source "${MOEQ_LLAMA_CPP}" ABSOLUTE BASE_DIR ${PROJECT_SOURCE_DIR})
    if(NOT EXISTS ${source}/ggml/src/ggml-backend-impl.h)
        message(FATAL_ERROR "${source} is not llama.cpp's source: it has no ggml/src/ggml-backend-impl.h")
    endif()
    target_include_directories(ggml-moeq SYSTEM PRIVATE ${source}/ggml/include ${source}/ggml/src)
    target_compile_definitions(ggml-moeq PRIVATE MOEQ_GGML_SOURCE)
    # Its headers define functions that call into ggml, and an unoptimized build keeps them.
    target_compile_options(ggml-moeq PRIVATE -ffunction-sections)
    target_link_options(ggml-moeq PRIVATE LINKER:--gc-sections)
endif()

add_library(moeq-preload MODULE preload.c)
target_compile_definitions(moeq-preload PRIVATE _GNU_SOURCE)
target_link_libraries(moeq-preload PRIVATE ${CMAKE_DL_LIBS})

# In a folder of their own, since `moeq exec` may add it to the library path.
set_target_properties(ggml-moeq moeq-preload PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/moeq-ggml)
set_target_properties(ggml-moeq PROPERTIES INSTALL_RPATH $ORIGIN/..)
install(TARGETS ggml-moeq moeq-preload DESTINATION ${CMAKE_INSTALL_LIBDIR}/moeq-ggml)
