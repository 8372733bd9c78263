// The very text that the library hands to Metal, compiled as C++.

#include "metal/emulation/kernels.hpp"

#define __METAL_VERSION__ 300  // NOLINT(bugprone-reserved-identifier)
#include <kernels.metal>
#undef thread

namespace moeq::emulation {
namespace {

template <class Job>
Job job_of(void (*)(Job&, volatile float*, uint3, uint, uint));

template <auto Kernel>
constexpr MetalKernel entry(const char* name) {
    using Job = decltype(job_of(Kernel));
    return {name, sizeof(Job), [](void* job, uint32_t x, uint32_t y) {
                matrix_digest() = 0;
                Kernel(*static_cast<Job*>(job), reinterpret_cast<float*>(block.shared.data()), {x, y, 0},
                       block.thread / 32, block.thread % 32);
            }};
}

}  // namespace

std::span<const MetalKernel> metal_kernels() {
    static constexpr MetalKernel kAll[] = {
        entry<measure>("measure"), entry<histogram>("histogram"), entry<scan>("scan"),     entry<place>("place"),
        entry<gather>("gather"),   entry<gemm>("gemm"),           entry<matvec>("matvec"), entry<combine>("combine")};
    return kAll;
}

void set_function_constants(std::span<const int32_t> values) {
    size_t index = 0;
    for (int* value : {&kFormat, &kGateFormat, &kTileTokens, &kOperandBytes}) *value = values[index++];
}

}  // namespace moeq::emulation
