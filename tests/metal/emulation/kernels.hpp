#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace moeq::emulation {

struct MetalKernel {
    const char* name;
    size_t job_bytes;
    /// As the running thread.
    void (*call)(void* job, uint32_t x, uint32_t y);
};

std::span<const MetalKernel> metal_kernels();
void set_function_constants(std::span<const int32_t> values);

}  // namespace moeq::emulation
