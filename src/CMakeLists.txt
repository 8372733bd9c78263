# One object for each instruction set. Only these get its flags, and they export no code.
add_library(moeq_paths OBJECT)
function(moeq_add_path name)
    target_sources(moeq_paths PRIVATE cpu/paths/${name}.cpp)
    set_source_files_properties(cpu/paths/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

# These two passes of GCC move a step's loads and multiplies apart until a tile's sums spill.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    set(in_source_order -fno-schedule-insns -fno-tree-ter)
endif()

moeq_add_path(portable)
moeq_add_path(portable_attention)
if(MOEQ_PORTABLE_ONLY)
    message(STATUS "Leaving out the vector paths: this build is slow")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
    set(avx2_flags -mavx2 -mfma -mf16c)
    set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    moeq_add_path(avx2 ${avx2_flags} ${in_source_order})
    moeq_add_path(avx2_attention ${avx2_flags} ${in_source_order})
    moeq_add_path(avx_vnni ${avx2_flags} -mavxvnni ${in_source_order})
    moeq_add_path(avx512 ${avx512_flags})
    moeq_add_path(avx512_attention ${avx512_flags} ${in_source_order})
    moeq_add_path(avx512_vnni ${avx512_flags} -mavx512vnni)
    moeq_add_path(avx512_vnni_attention ${avx512_flags} -mavx512vnni ${in_source_order})
    moeq_add_path(avx512_bf16 ${avx512_flags} -mavx512vnni -mavx512bf16 -mavx512vbmi)
    moeq_add_path(avx512_gather ${avx512_flags} -mavx512vnni)
    moeq_add_path(amx ${avx512_flags} -mavx512vnni -mavx512bf16 -mavx512vbmi -mamx-tile -mamx-int8 -mamx-bf16
                      ${in_source_order})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    moeq_add_path(neon)
    moeq_add_path(neon_attention)
    moeq_add_path(neon_dot -march=armv8.2-a+dotprod)
    moeq_add_path(neon_i8mm -march=armv8.2-a+dotprod+i8mm)
    target_compile_options(moeq_paths PRIVATE ${in_source_order})
endif()
# Kernels spell out their unrolling and vectors, so -O3 would only cost time. GCC 12 warns of its own intrinsics.
target_compile_options(moeq_paths PRIVATE -O2 $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
if(MOEQ_SANITIZE)
    target_compile_options(moeq_paths PRIVATE -O1)
endif()

add_library(moeq_objects OBJECT
    capi/attention.cpp
    capi/checkpoint.cpp
    capi/context.cpp
    capi/export.cpp
    capi/operators.cpp
    capi/quantize.cpp
    capi/weights.cpp
    checkpoint/checkpoint.cpp
    checkpoint/gguf_file.cpp
    checkpoint/gguf_layers.cpp
    checkpoint/gguf_model.cpp
    checkpoint/gguf_outline.cpp
    checkpoint/gguf_tensors.cpp
    checkpoint/hf_config.cpp
    checkpoint/hf_experts.cpp
    checkpoint/hf_integers.cpp
    checkpoint/hf_layers.cpp
    checkpoint/hf_matrices.cpp
    checkpoint/hf_quantization.cpp
    checkpoint/hf_saved.cpp
    checkpoint/hf_shards.cpp
    checkpoint/json.cpp
    checkpoint/ledger.cpp
    checkpoint/mapped_file.cpp
    checkpoint/rotation.cpp
    checkpoint/safetensors.cpp
    checkpoint/source.cpp
    cpu/attention.cpp
    cpu/dispatch.cpp
    cpu/experts.cpp
    cpu/features.cpp
    cpu/linear.cpp
    cpu/projection.cpp
    cpu/tuning.cpp
    formats/registry.cpp
    formats/row_layout.cpp
    moe/arguments.cpp
    moe/attention.cpp
    moe/context.cpp
    moe/delta_net.cpp
    moe/expert_cache.cpp
    moe/expert_map.cpp
    moe/experts.cpp
    moe/export.cpp
    moe/layer.cpp
    moe/linear.cpp
    moe/names.cpp
    moe/plan.cpp
    moe/quantize.cpp
    moe/router.cpp
    moe/staging.cpp
    moe/submission.cpp
    moe/token_steps.cpp
    moe/waves.cpp
    moe/weights.cpp
    quantize/activations.cpp
    quantize/fit.cpp
    quantize/hadamard.cpp
    stream/arena.cpp
    stream/cache.cpp
    stream/disk_file.cpp
    stream/loan.cpp
    stream/reader.cpp
    stream/shelf.cpp
    support/errors.cpp
    support/file_version.cpp
    support/interrupts.cpp
    support/names.cpp
    support/numa_$<IF:$<BOOL:${MOEQ_NUMA}>,hwloc,none>.cpp
    support/pages.cpp
    support/system.cpp
    threads/team.cpp
    threads/workers.cpp
    weights/bank.cpp
    weights/panel_array.cpp
    weights/scale_table.cpp
)
set(libraries OpenMP::OpenMP_CXX $<$<BOOL:${MOEQ_NUMA}>:PkgConfig::hwloc>)
# Or the compiler will not vectorize a clamp.
set_source_files_properties(quantize/fit.cpp PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
target_compile_definitions(moeq_objects PRIVATE MOEQ_VERSION="${PROJECT_VERSION}")
target_link_libraries(moeq_objects PRIVATE ${libraries} nlohmann_json::nlohmann_json)

foreach(target moeq_paths moeq_objects)
    target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include .)
    # Only explicit fused multiply-adds, so that every instantiation of a loop rounds alike.
    target_compile_options(${target} PRIVATE -ffp-contract=off)
endforeach()
set(objects $<TARGET_OBJECTS:moeq_paths> $<TARGET_OBJECTS:moeq_objects>)

foreach(stub no_cuda no_metal)
    add_library(moeq_${stub} OBJECT gpu/${stub}.cpp)
    target_include_directories(moeq_${stub} PRIVATE ${PROJECT_SOURCE_DIR}/include .)
endforeach()

if(MOEQ_CUDA OR MOEQ_EMULATE_CUDA)
    add_subdirectory(cuda)
endif()
if(MOEQ_CUDA)
    set(back_end $<TARGET_OBJECTS:moeq_cuda_host> $<TARGET_OBJECTS:moeq_cuda_kernels>)
    # Static, and it finds the driver only when asked for a GPU, so the library loads on any machine.
    set(back_end_libraries CUDA::cudart_static)
else()
    set(back_end $<TARGET_OBJECTS:moeq_no_cuda>)
endif()

if(MOEQ_METAL OR MOEQ_EMULATE_METAL)
    add_subdirectory(metal)
endif()
if(MOEQ_METAL)
    list(APPEND back_end $<TARGET_OBJECTS:moeq_metal_host> $<TARGET_OBJECTS:moeq_metal_runtime>)
    list(APPEND back_end_libraries "-framework Metal" "-framework Foundation")
else()
    list(APPEND back_end $<TARGET_OBJECTS:moeq_no_metal>)
endif()

# What is installed.
add_library(moeq SHARED ${objects} ${back_end})
add_library(moeq::moeq ALIAS moeq)
# A wheel holds no links, so there it has one name.
set_target_properties(moeq PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR})
if(SKBUILD)
    install(TARGETS moeq LIBRARY NAMELINK_SKIP)
else()
    set_target_properties(moeq PROPERTIES VERSION ${PROJECT_VERSION})
endif()
target_include_directories(moeq PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                       $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(moeq INTERFACE cxx_std_20)
target_link_libraries(moeq PRIVATE ${libraries} ${back_end_libraries})
if(NOT APPLE)
    target_link_options(moeq PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
endif()

# The float64 reference, for the command and the tests.
add_library(moeq_validation OBJECT validation/bf16_pairs.cpp validation/reference.cpp validation/synthetic.cpp)
target_include_directories(moeq_validation PRIVATE ${PROJECT_SOURCE_DIR}/include .)
target_link_libraries(moeq_validation PRIVATE OpenMP::OpenMP_CXX)
# The same code with its internals in reach, for the tests. moeq_core lacks a GPU back end, so that the emulation can
# bring its own.
add_library(moeq_core STATIC EXCLUDE_FROM_ALL ${objects} $<TARGET_OBJECTS:moeq_validation>)
add_library(moeq_internal STATIC EXCLUDE_FROM_ALL ${objects} $<TARGET_OBJECTS:moeq_validation> ${back_end})
foreach(target moeq_core moeq_internal)
    target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR}/include .)
    target_link_libraries(${target} PUBLIC ${libraries})
endforeach()
target_link_libraries(moeq_internal PUBLIC ${back_end_libraries})
