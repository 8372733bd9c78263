# The lists are cached for the emulation, which compiles the same files for the host.
set(host bank.cpp budget.cpp device.cpp experts.cpp features.cpp gpu.cpp hybrid.cpp linear.cpp link.cpp projection.cpp
         scratch.cpp self_test.cpp stages.cpp uploader.cpp)
set(kernels formats_0 formats_1 formats_2 formats_3 floats tokens combine mirror plan retile router)
list(TRANSFORM kernels REPLACE ".+" "${CMAKE_CURRENT_SOURCE_DIR}/kernels/\\0.cu")
set(MOEQ_CUDA_KERNELS ${kernels} CACHE INTERNAL "")

# The code that launches kernels knows nothing of CUDA's own headers.
add_library(moeq_cuda_host OBJECT ${host})
target_include_directories(moeq_cuda_host PRIVATE ${PROJECT_SOURCE_DIR}/include ..)
if(NOT MOEQ_CUDA)
    return()
endif()

add_library(moeq_cuda_kernels OBJECT ${kernels} hardware/runtime.cpp)
target_include_directories(moeq_cuda_kernels PRIVATE ${PROJECT_SOURCE_DIR}/include .. hardware)
target_link_libraries(moeq_cuda_kernels PRIVATE CUDA::cudart_static)
set(flags --expt-relaxed-constexpr -Xfatbin=-compress-all
          -fmad=false)  # only explicit fused multiply-adds, so that the quantizers round as on the CPU
foreach(architecture IN LISTS MOEQ_CUDA_ARCHITECTURES)
    if(architecture MATCHES "^(8[069]|90)-ptx$")
        list(APPEND flags -gencode=arch=compute_${CMAKE_MATCH_1},code=compute_${CMAKE_MATCH_1})
    elseif(architecture MATCHES "^(8[0679]|90a?|1[01][0-9][af]?|12[0-9][af])$")
        list(APPEND flags -gencode=arch=compute_${architecture},code=sm_${architecture})
    else()
        message(FATAL_ERROR "MOEQ_CUDA_ARCHITECTURES has ${architecture}: use 80, 89, 90a, 100, 120f or 90-ptx")
    endif()
endforeach()
if(MOEQ_WARNINGS_AS_ERRORS)
    list(APPEND flags -Werror=all-warnings)
endif()
target_compile_options(moeq_cuda_kernels PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
