#include "metal/emulation/matrices.hpp"

#include "emulation/threads.hpp"
#include "formats/scalars.hpp"

namespace moeq::emulation {

const std::array<float, 1 << 16> kHalves = [] {
    std::array<float, 1 << 16> all{};
    for (size_t bits = 0; bits < all.size(); ++bits) all[bits] = f16_to_f32(bits);
    return all;
}();

uint64_t& matrix_digest() {
    static uint64_t of_threads[1024];
    return of_threads[block.thread];
}

bool holds_matrices(const volatile void* address) {
    matrix_digest() = matrix_digest() * 31 + reinterpret_cast<uintptr_t>(address);
    return block.thread % 32 == 16;
}

void multiply_accumulate(float* out, const float* left, const float* right, const float* addend) {
    if (!holds_matrices(nullptr)) return;
    using Four = float __attribute__((vector_size(16)));
    for (int at = 0; at < 64; at += 4) {
        auto sum = load<Four>(addend + at);
        for (int k = 0; k < 8; ++k) sum += left[at / 8 * 8 + k] * load<Four>(right + k * 8 + at % 8);
        store(out + at, sum);
    }
}

}  // namespace moeq::emulation
