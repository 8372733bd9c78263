#pragma once

// Metal's types and functions, on the fibers of tests/emulation.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <utility>

#include "emulation/threads.hpp"
#include "formats/scalars.hpp"
#include "metal/emulation/matrices.hpp"

using uchar = uint8_t;
using ushort = uint16_t;
using uint = unsigned;
using ulong = unsigned long;

struct uint3 {
    uint x, y, z;
};

struct half {
    uint16_t bits;

    half() = default;
    explicit half(float value) : bits(moeq::f32_to_f16(value)) {}
    void operator=(const auto& other) volatile { bits = other.bits; }  // NOLINT(*-assign-operator)
    explicit operator float() const volatile { return moeq::emulation::kHalves[bits]; }
};

template <class To, class From>
To as_type(From value) {
    return std::bit_cast<To>(value);
}

namespace metal {

using std::exp;
using std::fabs;
using std::fma;
using std::isnan;
using std::ldexp;

template <class T>
T max(T a, T b) {
    return std::max(a, b);
}
template <class T>
T min(T a, T b) {
    return std::min(a, b);
}

template <class T, int Size>
struct alignas(Size * sizeof(T)) vec {
    T values[Size];

    T operator[](int index) const { return values[index]; }
};

enum class mem_flags { mem_threadgroup };

/// Each thread brings a digest of its matrix operations, which must be the same in a SIMD-group.
inline void barrier(int threads) {
    moeq::emulation::meet(threads, &moeq::emulation::matrix_digest(), [](void* const* all) {
        for (int i = 1; i < 32; ++i) {
            if (*static_cast<uint64_t*>(all[i]) != *static_cast<uint64_t*>(all[0])) {
                moeq::emulation::fault("the threads of a SIMD-group did different matrix operations");
            }
        }
    });
}
inline void simdgroup_barrier(mem_flags /*flags*/) { barrier(32); }
inline void threadgroup_barrier(mem_flags /*flags*/) { barrier(0); }

/// Each thread gets `Operation` over the values of all, or with `Exclusive`, of those before it.
template <auto Operation, bool Exclusive, class T>
T over_simdgroup(T value) {
    moeq::emulation::meet(32, &value, [](void* const* all) {
        T total = 0;
        for (int i = 0; i < 32; ++i) total = Operation(total, std::exchange(*static_cast<T*>(all[i]), total));
        for (int i = 0; i < 32 && !Exclusive; ++i) *static_cast<T*>(all[i]) = total;
    });
    return value;
}
inline constexpr auto kAdd = [](int a, int b) { return a + b; };
inline constexpr auto kLarger = [](uint a, uint b) { return std::max(a, b); };
inline int simd_sum(int value) { return over_simdgroup<kAdd, false>(value); }
inline int simd_prefix_exclusive_sum(int value) { return over_simdgroup<kAdd, true>(value); }
inline uint simd_max(uint value) { return over_simdgroup<kLarger, false>(value); }

/// Which thread holds which element is not specified. Here one holds all, and the others only keep their digest.
template <class T, int Cols, int Rows>
    requires(Cols == 8 && Rows == 8)
struct simdgroup_matrix {
    float values[64];
};
using simdgroup_float8x8 = simdgroup_matrix<float, 8, 8>;

template <class T, int Cols, int Rows>
simdgroup_matrix<T, Cols, Rows> make_filled_simdgroup_matrix(T value) {
    simdgroup_matrix<T, Cols, Rows> matrix;
    std::ranges::fill(matrix.values, value);
    return matrix;
}

template <class T>
void simdgroup_load(simdgroup_matrix<T, 8, 8>& matrix, const volatile T* from, ulong stride) {
    if (!moeq::emulation::holds_matrices(from)) return;
    for (int i = 0; i < 64; ++i) matrix.values[i] = static_cast<float>(from[i / 8 * stride + i % 8]);
}

inline void simdgroup_store(const simdgroup_float8x8& matrix, volatile float* to, ulong stride) {
    if (!moeq::emulation::holds_matrices(to)) return;
    for (int i = 0; i < 64; ++i) to[i / 8 * stride + i % 8] = matrix.values[i];
}

template <class T>
void simdgroup_multiply_accumulate(simdgroup_float8x8& out, const simdgroup_matrix<T, 8, 8>& left,
                                   const simdgroup_matrix<T, 8, 8>& right, const simdgroup_float8x8& addend) {
    moeq::emulation::multiply_accumulate(out.values, left.values, right.values, addend.values);
}

}  // namespace metal
