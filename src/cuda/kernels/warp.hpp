#pragma once

#include <bit>

#include "cuda/layout.hpp"
#include "intrinsics.hpp"

namespace moeq::cuda {

MOEQ_DEVICE int lane_index() { return thread_index() & (kWarpLanes - 1); }
MOEQ_DEVICE int warp_index() { return static_cast<unsigned>(thread_index()) / kWarpLanes; }
MOEQ_DEVICE int block_warps() { return static_cast<unsigned>(block_threads()) / kWarpLanes; }

/// For a value that all lanes have: the compiler then knows it, and keeps it in the warp's own registers.
MOEQ_DEVICE int uniform(int value) { return shuffle(value, 0); }

/// Over each `Lanes` neighbouring lanes, in pairs. All of them get the result.
template <int Lanes = kWarpLanes, class T>
MOEQ_DEVICE T sum_over(T value) {
    MOEQ_UNROLL
    for (int mask = 1; mask < Lanes; mask *= 2) value += shuffle_xor(value, mask);
    return value;
}

template <int Lanes = kWarpLanes, class T>
MOEQ_DEVICE T largest_over(T value) {
    MOEQ_UNROLL
    for (int mask = 1; mask < Lanes; mask *= 2) value = larger(value, shuffle_xor(value, mask));
    return value;
}

/// Values that are loaded and stored together.
template <class T, int Count>
struct alignas(sizeof(T) * Count) Pack {
    T values[Count];

    MOEQ_DEVICE T& operator[](int index) { return values[index]; }
    MOEQ_DEVICE const T& operator[](int index) const { return values[index]; }
};

/// Four neighbouring columns.
using Quad = Pack<float, 4>;

/// At an address that is aligned for T.
template <class T>
MOEQ_DEVICE const T& at(const void* address) {
    return *static_cast<const T*>(address);
}
template <class T>
MOEQ_DEVICE T& at(void* address) {
    return *static_cast<T*>(address);
}

MOEQ_DEVICE float as_float(uint32_t bits) { return std::bit_cast<float>(bits); }

}  // namespace moeq::cuda
