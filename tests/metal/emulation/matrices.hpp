#pragma once

// The inner loops of the emulation, which are built without sanitizers.

#include <array>
#include <cstdint>

namespace moeq::emulation {

/// By their bits.
extern const std::array<float, 1 << 16> kHalves;

/// Of the running thread.
uint64_t& matrix_digest();
/// Adds an access to the digest. The holder is a middle thread, so a missing barrier shows on either side of it.
bool holds_matrices(const volatile void* address);
/// out = left * right + addend, each 8 x 8.
void multiply_accumulate(float* out, const float* left, const float* right, const float* addend);

}  // namespace moeq::emulation
